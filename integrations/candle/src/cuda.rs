//! Candle's CUDA tensors as Heedful's, with the work queued on candle's own stream.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use candle_core::{
    CudaStorage, DType, Error, Layout, Result, Shape, Storage,
    backend::{BackendDevice, BackendStorage},
    bail,
    cuda::{
        CudaStorageSlice,
        cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop},
    },
};
use heedful::{
    PlanCache, Runtime, TensorMut,
    hal::{
        View, ViewMut,
        cuda::{Cuda, CudaMemory},
    },
};

use crate::{
    op::{Attend, out_shape},
    view::{element_type, strided},
};

struct Borrowed {
    plans: PlanCache<Cuda>,
    /// Dropped last, so the stream and its context outlive all that was made on them.
    _stream: Arc<CudaStream>,
}

thread_local! {
    /// By context and stream. Candle's default is the per-thread stream, whose one handle means
    /// another queue on each thread, so nothing here may pass between threads.
    static STREAMS: RefCell<HashMap<(usize, usize), Borrowed>> = RefCell::default();
}

fn with_plans<T>(
    stream: &Arc<CudaStream>,
    run: impl FnOnce(&PlanCache<Cuda>) -> heedful::Result<T>,
) -> heedful::Result<T> {
    let (context, handle) = (stream.context().cu_ctx(), stream.cu_stream());
    STREAMS.with_borrow_mut(|streams| {
        let borrowed = match streams.entry((context.addr(), handle.addr())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // SAFETY: the context is the stream's own, `Borrowed` keeps both alive, and the
                // device leaves this thread only for a self-check, which waits for its own work.
                let builder =
                    unsafe { Cuda::builder().borrow_stream(context.cast(), handle.cast()) };
                let plans = PlanCache::new(&Runtime::new(builder.build()?));
                entry.insert(Borrowed { plans, _stream: Arc::clone(stream) })
            }
        };
        run(&borrowed.plans)
    })
}

/// A tensor's memory while work on it is being queued.
struct Lent<'a> {
    memory: CudaMemory,
    dtype: DType,
    layout: &'a Layout,
    /// When dropped, makes other streams' later use of the tensor wait for that work.
    _order: SyncOnDrop<'a>,
}

impl<'a> Lent<'a> {
    fn new(storage: &'a CudaStorage, layout: &'a Layout, stream: &'a CudaStream) -> Result<Self> {
        fn read<'a, T>(
            slice: &'a CudaSlice<T>,
            on: &'a CudaStream,
        ) -> (usize, (u64, SyncOnDrop<'a>)) {
            (slice.num_bytes(), slice.device_ptr(on))
        }
        let (bytes, (address, order)) = match &storage.slice {
            CudaStorageSlice::F32(slice) => read(slice, stream),
            CudaStorageSlice::F16(slice) => read(slice, stream),
            CudaStorageSlice::BF16(slice) => read(slice, stream),
            CudaStorageSlice::F8E4M3(slice) => read(slice, stream),
            _ => bail!("a tensor is {:?}, but must be F32, F16 or BF16", storage.dtype()),
        };
        // SAFETY: the range is the slice's, which is only read, and which candle writes and frees
        // in the order of the stream.
        let memory = unsafe { CudaMemory::from_raw(address, bytes) };
        Ok(Self { memory, dtype: storage.dtype(), layout, _order: order })
    }

    fn view(&self) -> Result<heedful::Tensor<'_, CudaMemory>> {
        strided(View::new(&self.memory), self.dtype, self.layout)
    }
}

/// Candle has checked that Q, K and V are on one device, and [`Attend::apply`] that the slopes are.
pub(crate) fn attend(
    op: &Attend,
    qkv: [(&CudaStorage, &Layout); 3],
) -> Result<(CudaStorage, Shape)> {
    let [(q, q_layout), _, (_, v_layout)] = qkv;
    let (stream, shape) = (q.device.cuda_stream(), out_shape(q_layout, v_layout)?);
    let [lent_q, k, v] = qkv.map(|(storage, layout)| Lent::new(storage, layout, &stream));
    let (lent_q, k, v) = (lent_q?, k?, v?);

    let locked = op.scores.alibi_slopes.as_ref().map(|slopes| slopes.storage_and_layout());
    let lent_slopes = locked.as_ref().map(|(storage, layout)| match &**storage {
        Storage::Cuda(storage) => Lent::new(storage, layout, &stream),
        _ => Err(Error::msg("alibi_slopes is not on the GPU that q is on")),
    });
    let lent_slopes = lent_slopes.transpose()?;
    let slopes = lent_slopes.as_ref().map(Lent::view).transpose()?;
    let views = [lent_q.view()?, k.view()?, v.view()?];

    let (mut out, dtype) = (q.device.zeros_impl(&shape, q.dtype())?, element_type(q.dtype())?);
    let (address, order) = match &mut out.slice {
        CudaStorageSlice::F32(slice) => slice.device_ptr_mut(&stream),
        CudaStorageSlice::F16(slice) => slice.device_ptr_mut(&stream),
        CudaStorageSlice::BF16(slice) => slice.device_ptr_mut(&stream),
        _ => bail!("q is {:?}, but must be F32, F16 or BF16", q.dtype()),
    };
    // SAFETY: the range has just been allocated on this stream, and nothing else refers to it.
    let mut memory = unsafe { CudaMemory::from_raw(address, shape.elem_count() * dtype.size()) };
    let target = TensorMut::new(ViewMut::new(&mut memory), dtype, shape.dims());
    with_plans(&stream, |plans| op.run(plans, views, slopes, target?)).map_err(Error::wrap)?;
    drop(order);
    Ok((out, shape))
}
