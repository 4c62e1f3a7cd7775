//! Extra memory grows no faster than the tokens: no score matrix, and no gathered copy of a cache.
//!
//! The allocator counts for the whole process, so this target holds a single test.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use heedful::{
    Attention, Batch, Cpu, DType, DeviceTensor, KvCache, KvLayout, Mask, Result, Runtime, Sequence,
    Spec,
};

/// Bytes that have been asked of the heap, whether or not they have been freed since.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the contract is the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// An upper bound on the bytes that planning and running take, and the size of the cache.
///
/// Large scratch is mapped, which the allocator does not see, so the plan's own figure is added.
fn extra_bytes(tokens: usize, keys: usize, mask: Mask) -> Result<(usize, usize)> {
    let (runtime, spec) = (Runtime::new(Cpu::builder().threads(1).build()?), spec());
    let (attention, device, pages) = (Attention::new(&runtime, spec)?, runtime.device(), keys / 16);
    let cache = KvCache::new(&attention, pages, KvLayout::TokenMajor)?;
    let zeros = || DeviceTensor::zeros(device, spec.dtype, &[tokens, spec.q_heads, spec.head_dim]);
    let (q, mut out, mut batch) = (zeros()?, zeros()?, Batch::new());
    batch.push_paged(Sequence::new(tokens, keys), 0..pages as i32);
    // Compiling sets aside each thread's workspace, which no length affects.
    attention.plan(&Batch::new(), mask)?;

    let before = ALLOCATED.load(Relaxed);
    let mut plan = attention.plan(&batch, mask)?;
    let planned = ALLOCATED.load(Relaxed);
    plan.run(cache.inputs(q.view())?, out.view_mut())?;
    assert_eq!(ALLOCATED.load(Relaxed), planned, "a run must not allocate");
    let cache_bytes = 2 * keys * spec.kv_heads * spec.head_dim * spec.dtype.size();
    Ok((planned - before + plan.scratch_bytes(), cache_bytes))
}

fn spec() -> Spec {
    Spec::new(4, 2, 64, DType::F16).paged(16)
}

#[test]
fn extra_memory_grows_no_faster_than_the_tokens() -> Result<()> {
    // The window only saves time: a score matrix would be as large with it.
    let steps = [
        ("decode", Some(1), Mask::causal()),
        ("a chunk of 64", Some(64), Mask::causal()),
        ("whole prefill", None, Mask::sliding_window(32)),
    ];
    for (name, tokens, mask) in steps {
        let measure = |keys| extra_bytes(tokens.unwrap_or(keys), keys, mask);
        let ((at_4k, _), (at_40k, cache)) = (measure(4096)?, measure(40_960)?);
        println!("{name}: {at_4k} bytes at 4k keys, {at_40k} at 40k, for a cache of {cache}");
        assert!(at_40k <= 10 * at_4k, "{name}: {at_4k} bytes became {at_40k}");
        assert!(at_40k < cache / 4, "{name}: {at_40k} bytes, for a cache of {cache}");
    }
    Ok(())
}
