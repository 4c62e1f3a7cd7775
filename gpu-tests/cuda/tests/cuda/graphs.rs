//! A step is captured once for its bucket, and replayed for any batch.

use std::ptr;

use cudarc::driver::sys;
use heedful::{
    AppendPlan, Attention, Batch, Bucket, DType, DeviceTensor, Error, KvCache, KvLayout, Mask,
    Plan, Runtime, Sequence, Spec,
    backend::{Kernels, Role, Tiles},
    hal::{
        Device, DeviceError,
        cuda::{Cuda, CudaSource},
    },
    tuning::Tuning,
};
use heedful_conformance::HostTensor;

use crate::{Outcome, device::check_vector_add, emulator::cost_of, runtime};

const TOKENS: usize = 32;
const PAGES: usize = 64;
const PAGE_SIZE: usize = 16;

fn spec() -> Spec {
    Spec::new(4, 2, 32, DType::F16).paged(PAGE_SIZE)
}

/// An append and an attention, with all that they use.
struct CachedLayer {
    runtime: Runtime<Cuda>,
    append: AppendPlan<Cuda>,
    plan: Plan<Cuda>,
    cache: KvCache<Cuda>,
    q: DeviceTensor<Cuda>,
    kv: DeviceTensor<Cuda>,
    out: DeviceTensor<Cuda>,
}

impl CachedLayer {
    fn new(runtime: &Runtime<Cuda>) -> Outcome<Self> {
        let (device, spec) = (runtime.device(), spec());
        let attention = Attention::new(runtime, spec)?;
        let varied = |tokens, heads| {
            let value = |i: usize| (i * i % 1009) as f32 / 505.0 - 1.0;
            HostTensor::from_fn(spec.dtype, &[tokens, heads, 32], value)?.upload(device)
        };
        let mut cache = KvCache::new(&attention, PAGES, KvLayout::TokenMajor)?;
        let (old, slots) = (varied(PAGES * PAGE_SIZE, 2)?, Vec::from_iter(0..1024));
        cache.append(&attention.plan_append(&slots)?, old.view(), old.view())?;
        let bucket = Bucket::new(4, TOKENS, TOKENS, PAGES * PAGE_SIZE);
        Ok(Self {
            runtime: runtime.clone(),
            append: attention.plan_append(&[-1; TOKENS])?,
            plan: attention.plan_in(bucket, &Batch::new(), Mask::causal())?,
            cache,
            q: varied(TOKENS, 4)?,
            kv: varied(TOKENS, 2)?,
            out: DeviceTensor::zeros(device, spec.dtype, &[TOKENS, 4, 32])?,
        })
    }

    /// Plans sequences of these new tokens and keys, on pages from `first_page` round the cache.
    fn refill(&mut self, lens: &[(usize, usize)], first_page: usize) -> Outcome {
        let (mut batch, mut slots) = (Batch::new(), Vec::new());
        let mut free = (first_page..).map(|page| (page * 5 % PAGES) as i32);
        for &(tokens, keys) in lens {
            let pages: Vec<_> = free.by_ref().take(keys.div_ceil(PAGE_SIZE)).collect();
            let slot = |key| pages[key / PAGE_SIZE] * PAGE_SIZE as i32 + (key % PAGE_SIZE) as i32;
            slots.extend((keys - tokens..keys).map(slot));
            batch.push_paged(Sequence::new(tokens, keys), pages);
        }
        slots.resize(TOKENS, -1);
        self.append.refill(&slots)?;
        Ok(self.plan.refill(&batch)?)
    }

    fn run(&mut self) -> heedful::Result<()> {
        self.cache.append(&self.append, self.kv.view(), self.kv.view())?;
        self.plan.run(self.cache.inputs(self.q.view())?, self.out.view_mut())
    }

    fn out(&self) -> Outcome<Vec<u8>> {
        Ok(self.out.to_bytes(self.runtime.device())?)
    }
}

/// Checks that `replay`, which was captured from `captured`, does what plain calls do.
fn check_replays(captured: &mut CachedLayer, mut replay: impl FnMut() -> Outcome) -> Outcome {
    let mut direct = CachedLayer::new(&captured.runtime)?;
    let batches = [&[(1, 40), (1, 700)][..], &[(25, 90), (2, 600), (1, 1)], &[(32, 32)]];
    for (turn, lens) in batches.into_iter().enumerate() {
        let before = captured.out()?;
        direct.refill(lens, 7 * turn)?;
        direct.run()?;
        captured.refill(lens, 7 * turn)?;
        replay()?;
        assert!(captured.out()? == direct.out()? && captured.out()? != before, "{lens:?}");
    }
    Ok(())
}

pub fn a_captured_step_replays_with_new_lengths_and_pages() -> Outcome {
    let runtime = runtime()?;
    let mut step = CachedLayer::new(&runtime)?;
    step.refill(&[(1, 5)], 0)?;
    let mut graph = runtime.device().capture(|| step.run())?;
    assert!(step.out()?.iter().all(|&byte| byte == 0), "a capture must run nothing");
    // SAFETY: `step` outlives the replays, and its batches lie within its tensors.
    check_replays(&mut step, || Ok(unsafe { graph.replay() }?))
}

pub fn a_graph_and_a_change_of_tiles_do_not_disturb_each_other() -> Outcome {
    let runtime = runtime()?;
    let last = |role| CudaSource::tile_candidates(runtime.device(), &spec(), role).pop();
    let (mut tuning, mut tiles) = (Tuning::default(), Tiles::default());
    (tiles.prefill, tiles.decode) = (last(Role::Prefill), last(Role::Decode));
    tuning.set(spec(), tiles);
    let mut captured = Vec::new();
    for runtime in [runtime.clone(), runtime.with_tuning(tuning)] {
        let mut step = CachedLayer::new(&runtime)?;
        captured.push((runtime.device().capture(|| step.run())?, step));
    }
    for (graph, step) in &mut captured {
        // SAFETY: as in the test above.
        check_replays(step, || Ok(unsafe { graph.replay() }?))?;
    }
    Ok(())
}

pub fn a_step_fits_in_the_callers_capture_so_it_never_waits_or_allocates() -> Outcome {
    let runtime = runtime()?;
    let (cuda, mut step) = (runtime.device(), CachedLayer::new(&runtime)?);
    let (stream, dropped) = (cuda.raw_stream().cast(), cuda.alloc(8)?);
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the handles are the device's own, and `step` is as in the tests above.
    unsafe {
        sys::cuCtxPushCurrent_v2(cuda.raw_context().cast()).result()?;
        sys::cuStreamBeginCapture_v2(stream, mode).result()?;
        step.run()?;
        drop(dropped);
        let refused = [cuda.sync(), cuda.alloc(8).map(drop)];
        assert!(refused.iter().all(|result| matches!(result, Err(DeviceError::Invalid(_)))));
        sys::cuStreamEndCapture(stream, &mut graph).result()?;
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
        check_replays(&mut step, || Ok(sys::cuGraphLaunch(executable, stream).result()?))?;
        sys::cuGraphExecDestroy(executable).result()?;
        sys::cuGraphDestroy(graph).result()?;
        Ok(sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result()?)
    }
}

pub fn a_refill_and_its_step_never_wait_for_the_stream() -> Outcome {
    let mut step = CachedLayer::new(&runtime()?)?;
    let cost = cost_of(|| {
        step.refill(&[(25, 90), (2, 600)], 0)?;
        Ok(step.run()?)
    })?;
    assert!(cost.busy_blocks > 0 && cost.waits == 0, "{cost:?}");
    Ok(())
}

pub fn a_failed_capture_leaves_the_device_usable() -> Outcome {
    let cuda = Cuda::new()?;
    let nested = cuda.capture(|| cuda.capture(|| Ok::<_, Error>(())).map(drop));
    assert_eq!(nested.unwrap_err().to_string(), "this thread is already capturing a graph");
    check_vector_add(&cuda)
}
