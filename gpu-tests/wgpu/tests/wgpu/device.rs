//! The device layer alone, and the sharing of a caller's device and buffers.

use heedful::{
    Attention, Batch, DType, Device, Inputs, Mask, Spec, Tensor, TensorMut,
    hal::{
        DeviceError, Launch, View, ViewMut,
        wgpu::{Binding, Wgpu, WgslSource, v31},
    },
};
use heedful_conformance::Case;

use crate::{Outcome, devices};

const VECTOR_ADD: &str = "
    struct Params { constant: f32, second_at: u32 }
    @group(0) @binding(0) var<storage, read> first: array<f32>;
    @group(0) @binding(1) var<storage, read> second: array<f32>;
    @group(0) @binding(2) var<storage, read_write> sums: array<f32>;

    @compute @workgroup_size(1)
    fn main(@builtin(workgroup_id) id: vec3u) {
        let i = id.x + 5u * id.y + 20u * id.z;
        sums[i] = first[i] + second[params.second_at + i] + params.constant;
    }";

pub fn a_vector_add_runs() -> Outcome {
    for device in [devices::best()?, devices::least()?] {
        let values: Vec<f32> = (0..131).map(|i| i as f32).collect();
        let (mut input, mut output) = (device.alloc(4 * 131)?, device.alloc(4 * 60)?);
        device.write(ViewMut::new(&mut input), bytemuck::cast_slice(&values))?;

        let program = device.compile(&WgslSource::new("add", VECTOR_ADD, 2, 1))?;
        let inputs = [View::new(&*input), View::new(&*input).slice(4 * 71..4 * 131)?];
        let params = [0.5f32.to_bits(), Binding::of(inputs[1], device.limits()).lead as u32 / 4];
        let outputs = &mut [ViewMut::new(&mut *output)];
        // SAFETY: the grid has as many workgroups as the shortest view has elements.
        unsafe { device.launch(&program, Launch::new([5, 4, 3], &inputs, outputs, &params)) }?;

        let mut sums = vec![0f32; 60];
        device.read(View::new(&output), bytemuck::cast_slice_mut(&mut sums))?;
        assert_eq!(sums, values[..60].iter().map(|x| 2.0 * x + 71.5).collect::<Vec<_>>());
    }
    Ok(())
}

pub fn copies_take_any_offset_and_length_across_buffers() -> Outcome {
    let device = devices::cramped(1024)?;
    let mut memory = device.alloc(4001)?;
    assert_eq!(v31::buffers(&memory).count(), 3);
    let mut expected = vec![0u8; 4001];
    let ranges = [0..0, 1..2, 2..4, 3..9, 1533..1539, 1535..3075, 3999..4001, 7..4001, 0..4000];
    for (round, range) in ranges.into_iter().enumerate() {
        let data: Vec<_> = range.clone().map(|i| (i * 7 + round + 1) as u8).collect();
        expected[range.clone()].copy_from_slice(&data);
        device.write(ViewMut::new(&mut *memory).slice(range.clone())?, &data)?;
        for range in [range, 0..4001] {
            let mut found = vec![0; range.len()];
            device.read(View::new(&*memory).slice(range.clone())?, &mut found)?;
            assert_eq!(found, expected[range]);
        }
    }
    Ok(())
}

pub fn copies_within_memory_take_any_offset_and_length_across_buffers() -> Outcome {
    let device = devices::cramped(1024)?;
    let mut expected: Vec<_> = (0..4001).map(|i| (i % 251) as u8).collect();
    let mut memory = device.alloc(expected.len())?;
    device.write(ViewMut::new(&mut memory), &expected)?;
    for (bytes, copies) in
        [(1, [(0, 2), (0, 3)]), (34, [(6, 1520), (40, 1554)]), (1301, [(1, 1302), (1, 2699)])]
    {
        device.copy_within(ViewMut::new(&mut *memory).slice(1..4001)?, bytes, &copies)?;
        for (from, to) in copies {
            expected[1..].copy_within(from..from + bytes, to);
        }
    }
    let refused = device.copy_within(ViewMut::new(&mut memory), 2, &[(0, 9), (0, 4000)]);
    assert!(matches!(refused, Err(DeviceError::Invalid(_))));
    let mut found = vec![0; expected.len()];
    device.read(View::new(&memory), &mut found)?;
    assert_eq!(found, expected);
    Ok(())
}

pub fn bad_requests_are_errors() -> Outcome {
    let device = devices::cramped(1024)?;
    for bytes in [usize::MAX, usize::MAX / 8] {
        assert_eq!(device.alloc(bytes).unwrap_err(), DeviceError::OutOfMemory { bytes });
    }
    assert!(matches!(Wgpu::builder().adapter(999).build(), Err(DeviceError::Missing(_))));

    let misspelt = WgslSource::new("add", VECTOR_ADD.replace("+ second", "+ third"), 2, 1);
    let error = device.compile(&misspelt).unwrap_err();
    assert!(matches!(&error, DeviceError::Compile(log) if log.contains("third")), "{error}");

    let program = device.compile(&WgslSource::new("add", VECTOR_ADD, 2, 1))?;
    let (input, mut output) = (device.alloc(1100)?, device.alloc(1024)?);
    assert!(device.write(ViewMut::new(&mut output), &[0; 9]).is_err());
    let mut launch = |grid, bytes| {
        let (inputs, outputs) =
            ([View::new(&*input).slice(0..bytes)?; 2], &mut [ViewMut::new(&mut *output)]);
        // SAFETY: each of these launches is refused.
        unsafe { device.launch(&program, Launch::new(grid, &inputs, outputs, &[0u32; 2])) }
    };
    let message = "a launch's grid is [101, 1, 1], but the limit of each axis is 100";
    assert_eq!(launch([101, 1, 1], 1024).unwrap_err().to_string(), message);
    let message = "a view has 1100 bytes, but one binding holds only 1024 of them";
    assert_eq!(launch([1; 3], 1100).unwrap_err().to_string(), message);

    let error = v31::adopt_buffers([devices::callers_buffer(&device, 6)]).unwrap_err();
    assert_eq!(error.to_string(), "buffer 0 has 6 bytes, but must have a multiple of 4");
    let foreign = devices::least()?.alloc(4)?;
    assert!(matches!(device.read(View::new(&foreign), &mut [0; 4]), Err(DeviceError::Invalid(_))));
    Ok(device.sync()?)
}

pub fn a_lost_device_is_an_error() -> Outcome {
    let (opened, adopted) = (devices::best()?, devices::cramped(1024)?);
    for device in [opened, adopted] {
        let memory = device.alloc(4)?;
        v31::handles(&device).0.destroy();
        let is_lost = |result| matches!(result, Err(DeviceError::Failed(_)));
        assert!(is_lost(device.sync()));
        assert!(is_lost(device.read(View::new(&memory), &mut [0; 4])));
        assert!(is_lost(device.alloc(4).map(drop)));
        assert!(is_lost(device.compile(&WgslSource::new("add", VECTOR_ADD, 2, 1)).map(drop)));
    }
    Ok(())
}

/// Engines that pool memory hand out ranges of one buffer, for inputs and outputs alike.
pub fn attention_runs_within_one_buffer_of_the_callers() -> Outcome {
    attend_in_callers_buffer(4096)
}

pub fn a_callers_buffer_may_end_within_a_vector() -> Outcome {
    attend_in_callers_buffer(4 * TENSOR_BYTES + 4)
}

const SHAPE: [usize; 3] = [5, 1, 3];
const TENSOR_BYTES: usize = 5 * 3 * size_of::<f32>();

/// Puts the output at the start of a buffer of `bytes`, and Q, K and V at its end.
fn attend_in_callers_buffer(bytes: usize) -> Outcome {
    let owner = devices::best()?;
    let (device, queue) = v31::handles(&owner);
    let runtime = devices::runtime(v31::adopt_device(device.clone(), queue.clone())?);
    let spec = Spec::new(1, 1, 3, DType::F32);
    let case = Case::random(spec, Mask::causal(), &[(5, 5)], 1)?;
    let buffer = devices::callers_buffer(&owner, bytes);
    let first = bytes - 3 * TENSOR_BYTES;
    queue.write_buffer(
        &buffer,
        first as u64,
        &[case.q.bytes(), case.k.bytes(), case.v.bytes()].concat(),
    );

    let (inputs, mut output) =
        (v31::adopt_buffers([buffer.clone()])?, v31::adopt_buffers([buffer])?);
    let [q, k, v] = [0, 1, 2].map(|i| {
        Tensor::new(View::new(&inputs).slice(first + i * TENSOR_BYTES..bytes)?, DType::F32, &SHAPE)
    });
    let mut plan = Attention::new(&runtime, spec)?.plan(&Batch::packed([5]), Mask::causal())?;
    plan.run(
        Inputs::new(q?, k?, v?),
        TensorMut::new(ViewMut::new(&mut output), DType::F32, &SHAPE)?,
    )?;

    let mut out = [0f32; 15];
    owner.read(View::new(&output).slice(0..TENSOR_BYTES)?, bytemuck::cast_slice_mut(&mut out))?;
    assert!(case.spot_check(&out, 5)?.passed(), "{out:?}");
    Ok(())
}
