//! The device alone, on a vector add, which shows that it knows nothing of attention.

use std::{ffi::c_void, fs, ptr};

use heedful::{
    Attention, Batch, DType, DeviceTensor, Inputs, Mask, Spec, Tensor,
    hal::{
        Device, DeviceError, Launch, View, ViewMut,
        cuda::{Cuda, CudaMemory, CudaSource},
    },
};

use crate::{Outcome, emulator, runtime};

const ADD: &str = r#"
extern "C" __global__ void add(const float* a, const float* b, float* sum, const float extra) {
  const int i = (blockIdx.y * 3 + blockIdx.x) * 32 + threadIdx.x;
  sum[i] = a[i] + b[i] + extra;
}"#;

fn add_source() -> CudaSource {
    CudaSource::new(ADD, "add", 32)
}

pub fn check_vector_add(cuda: &Cuda) -> Outcome {
    let values: Vec<f32> = (0..193).map(|i| i as f32).collect();
    let (mut input, output) = (cuda.alloc(193 * 4)?, cuda.alloc(192 * 4)?);
    cuda.write(ViewMut::new(&mut input), bytemuck::cast_slice(&values))?;
    // SAFETY: `output` outlives this, and is not used until the launch is done.
    let mut borrowed = unsafe { CudaMemory::from_raw(output.address(), 192 * 4) };

    let program = cuda.compile(&add_source())?;
    let inputs = [View::new(&*input), View::new(&*input).slice(4..193 * 4)?];
    let mut outputs = [ViewMut::new(&mut borrowed)];
    // SAFETY: the grid has a thread for each element of the output, and the inputs are no shorter.
    unsafe { cuda.launch(&program, Launch::new([3, 2, 1], &inputs, &mut outputs, &0.5f32)) }?;
    drop(borrowed);

    let mut sums = [0f32; 192];
    cuda.read(View::new(&output), bytemuck::cast_slice_mut(&mut sums))?;
    assert_eq!(sums, std::array::from_fn(|i| 2.0 * i as f32 + 1.5));
    Ok(())
}

pub fn a_vector_add_runs_on_owned_and_borrowed_streams() -> Outcome {
    let owner = Cuda::new()?;
    for stream in [owner.raw_stream(), ptr::null_mut()] {
        // SAFETY: `owner` outlives the borrower.
        let borrower = unsafe { Cuda::builder().borrow_stream(owner.raw_context(), stream) };
        check_vector_add(&borrower.build()?)?;
    }
    std::thread::scope(|scope| scope.spawn(|| check_vector_add(&owner)).join().unwrap())
}

pub fn work_moves_to_another_stream_and_stays_in_order() -> Outcome {
    let (cuda, other) = (Cuda::new()?, Cuda::new()?);
    let (own, lent) = (cuda.raw_stream(), other.raw_stream());
    // SAFETY: both streams are in the primary context, and `other` outlives the use of its own.
    unsafe {
        cuda.set_stream(lent)?;
        check_vector_add(&cuda)?;
        cuda.set_stream(own)?;
    }
    assert_eq!([emulator::launches(own)?, emulator::launches(lent)?], [0, 1]);
    assert!(emulator::follows(lent, own)? && emulator::follows(own, lent)?);
    Ok(())
}

/// A stream that is ordered with the default one, as CUDA makes them unless told otherwise.
fn blocking_stream(cuda: &Cuda) -> Outcome<*mut c_void> {
    let mut stream = ptr::null_mut::<c_void>();
    assert_eq!(emulator::call("cuCtxPushCurrent_v2", cuda.raw_context(), ptr::null_mut())?, 0);
    assert_eq!(emulator::call("cuStreamCreate", (&raw mut stream).cast(), ptr::null_mut())?, 0);
    Ok(stream)
}

pub fn a_stream_may_be_destroyed_once_it_is_left() -> Outcome {
    let cuda = Cuda::new()?;
    let [first, second] = [blocking_stream(&cuda)?, blocking_stream(&cuda)?];
    let mut buffers = Vec::new();
    for stream in [first, second] {
        // SAFETY: the stream is in the device's context, and lives until it is left.
        unsafe { cuda.set_stream(stream) }?;
        check_vector_add(&cuda)?;
        buffers.push(cuda.alloc(8)?);
        cuda.leave_stream()?;
        assert_eq!(emulator::call("cuStreamDestroy_v2", stream, ptr::null_mut())?, 0);
    }
    drop(buffers);
    check_vector_add(&cuda)?;
    assert!(emulator::follows(second, first)? && emulator::follows(cuda.raw_stream(), second)?);
    Ok(())
}

pub fn the_default_stream_counts_as_captured_with_a_blocking_one() -> Outcome {
    let cuda = Cuda::new()?;
    let (stream, mut graph) = (blocking_stream(&cuda)?, ptr::null_mut::<c_void>());
    // SAFETY: the default stream is always alive.
    unsafe { cuda.set_stream(ptr::null_mut()) }?;
    assert_eq!(emulator::call("cuStreamBeginCapture_v2", stream, ptr::null_mut())?, 0);
    assert!(cuda.is_captured()?);
    // SAFETY: the stream is in the device's context, and is never destroyed.
    unsafe { cuda.set_stream(stream) }?;
    assert_eq!(emulator::call("cuStreamEndCapture", stream, (&raw mut graph).cast())?, 0);
    check_vector_add(&cuda)
}

pub fn a_flag_that_a_kernel_raises_fails_the_next_wait() -> Outcome {
    const RAISE: &str = r#"
extern "C" __global__ void report(unsigned long long* flag, const unsigned long long word) {
  *flag = word;
}"#;
    let cuda = Cuda::new()?;
    let address = cuda.flag(|slot| format!("slot {slot} is past the cache"))?;
    // SAFETY: the word lives as long as the device.
    let mut flag = unsafe { CudaMemory::from_raw(address, size_of::<u64>()) };
    let program = cuda.compile(&CudaSource::new(RAISE, "report", 32))?;
    cuda.sync()?;
    let mut outputs = [ViewMut::new(&mut flag)];
    // SAFETY: the kernel writes just that word.
    unsafe { cuda.launch(&program, Launch::new([1; 3], &[], &mut outputs, &912u64)) }?;
    assert_eq!(cuda.sync(), Err(DeviceError::Invalid("slot 912 is past the cache".into())));
    Ok(cuda.check_flags()?)
}

pub fn writes_of_any_size_and_copies_arrive() -> Outcome {
    let cuda = Cuda::new()?;
    // This goes round the ring of pinned memory.
    let mut data = Vec::from_iter((0..9_000_001).map(|i| (i % 251) as u8));
    let (mut buffer, mut found) = (cuda.alloc(data.len())?, vec![0; data.len()]);
    cuda.write(ViewMut::new(&mut buffer), &data)?;
    cuda.copy_within(ViewMut::new(&mut buffer), 33, &[(1, 100), (1, 7001)])?;
    assert!(cuda.copy_within(ViewMut::new(&mut buffer), 33, &[(1, 500), (1, data.len())]).is_err());
    cuda.read(View::new(&buffer), &mut found)?;
    data.copy_within(1..34, 100);
    data.copy_within(1..34, 7001);
    assert!(found == data);
    Ok(())
}

pub fn bad_requests_are_errors() -> Outcome {
    let (cuda, other) = (Cuda::new()?, Cuda::new()?);
    assert_eq!(cuda.alloc(1 << 50).unwrap_err(), DeviceError::OutOfMemory { bytes: 1 << 50 });
    assert!(matches!(Cuda::builder().index(999).build(), Err(DeviceError::Missing(_))));

    let mut buffer = cuda.alloc(8)?;
    assert!(cuda.write(ViewMut::new(&mut buffer), &[0; 9]).is_err());
    let error = other.write(ViewMut::new(&mut buffer), &[0; 8]).unwrap_err();
    assert_eq!(error.to_string(), "the buffer was allocated by another CUDA device");

    let error = cuda.compile(&CudaSource::new(ADD.replace("+ extra", "+ typo"), "add", 32));
    assert!(matches!(error, Err(DeviceError::Compile(log)) if log.contains("typo")));
    assert!(cuda.compile(&CudaSource::new(ADD, "absent", 32)).is_err());
    let error = cuda.compile(&add_source().with_shared_bytes(1 << 20)).unwrap_err();
    assert!(error.to_string().starts_with("add needs 1048576 bytes of shared memory"), "{error}");
    check_vector_add(&cuda)
}

pub fn a_second_start_never_compiles_unless_an_entry_is_damaged() -> Outcome {
    let dir = tempfile::tempdir()?;
    let disk_hits_of_a_start = || -> Outcome<u64> {
        let cuda = Cuda::builder().cache_dir(dir.path()).build()?;
        check_vector_add(&cuda)?;
        Ok(cuda.disk_hits())
    };
    assert_eq!([disk_hits_of_a_start()?, disk_hits_of_a_start()?], [0, 1]);
    let entry = fs::read_dir(&dir)?.next().ok_or("nothing was cached")??.path();
    fs::write(&entry, &fs::read(&entry)?[..100])?;
    assert_eq!([disk_hits_of_a_start()?, disk_hits_of_a_start()?], [0, 1]);
    // A cache that cannot be written costs time and nothing else.
    check_vector_add(&Cuda::builder().cache_dir(entry).build()?)
}

pub fn misaligned_borrowed_memory_is_refused() -> Outcome {
    let (runtime, shape) = (runtime()?, [1, 1, 4]);
    let attention = Attention::new(&runtime, Spec::new(1, 1, 4, DType::F32))?;
    let buffer = runtime.device().alloc(32)?;
    // SAFETY: the range lies within `buffer`, which outlives it and is never written.
    let memory = unsafe { CudaMemory::from_raw(buffer.address() + 2, 16) };
    let q = Tensor::new(View::new(&memory), DType::F32, &shape)?;
    let mut out = DeviceTensor::zeros(runtime.device(), DType::F32, &shape)?;
    let mut plan = attention.plan(&Batch::packed([1]), Mask::full())?;
    let error = plan.run(Inputs::new(q, q, q), out.view_mut()).unwrap_err();
    assert!(error.to_string().ends_with("but f32 needs a multiple of 4"), "{error}");
    Ok(())
}
