//! Extra memory grows no faster than the tokens: no score matrix, and no gathered copy of a cache.
//! And where memory runs out, that is an error.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use heedful::{
    Attention, Batch, Cpu, DType, DeviceTensor, Error, KeyRanges, KvCache, KvLayout, Mask, Result,
    Runtime, Sequence, Spec, hal::DeviceError, linear::*,
};

thread_local! {
    /// Bytes that have been asked of the heap, whether or not they have been freed since.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    /// How many more large allocations succeed before one fails.
    static LARGE_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
}

const LARGE: usize = 1 << 16;

struct Counting;

// SAFETY: every call fails, or goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        if layout.size() >= LARGE && LARGE_LEFT.replace(LARGE_LEFT.get().wrapping_sub(1)) == 0 {
            return std::ptr::null_mut();
        }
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

    let before = ALLOCATED.get();
    let mut plan = attention.plan(&batch, mask)?;
    let planned = ALLOCATED.get();
    plan.run(cache.inputs(q.view())?, out.view_mut())?;
    assert_eq!(ALLOCATED.get(), planned, "a run must not allocate");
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

#[test]
fn linear_attentions_memory_does_not_grow_with_a_prompt() -> Result<()> {
    let runtime = Runtime::new(Cpu::builder().threads(1).build()?);
    let spec =
        DeltaSpec { gate: Gate::None, beta: false, ..DeltaSpec::new(2, 2, 16, 16, DType::F16) };
    let (rule, conv) = (
        DeltaRule::new(&runtime, spec)?,
        CausalConv::new(&runtime, ConvSpec::new(32, 4, spec.dtype))?,
    );
    let zeros = |shape: &[usize]| DeviceTensor::zeros(runtime.device(), spec.dtype, shape);
    let extra_bytes = |tokens| -> Result<usize> {
        let (qkv, mut out) = (zeros(&[tokens, 2, 16])?, zeros(&[tokens, 2, 16])?);
        let (x, weight, mut y) = (zeros(&[tokens, 32])?, zeros(&[32, 4])?, zeros(&[tokens, 32])?);
        let (batch, before) =
            (StateBatch::from_iter([StateSequence::stateless(tokens)]), ALLOCATED.get());
        let (mut rule, mut conv, planned) =
            (rule.plan(&batch)?, conv.plan(&batch)?, ALLOCATED.get());
        conv.run(ConvInputs::new(x.view(), weight.view()), y.view_mut(), None)?;
        rule.run(DeltaInputs::new(qkv.view(), qkv.view(), qkv.view()), out.view_mut(), None)?;
        assert_eq!(ALLOCATED.get(), planned, "a run must not allocate");
        Ok(planned - before + rule.scratch_bytes() + conv.scratch_bytes())
    };
    // The first plans compile.
    extra_bytes(2)?;
    assert_eq!(extra_bytes(40_960)?, extra_bytes(64)?);
    Ok(())
}

#[test]
fn planning_reports_a_lack_of_memory_at_whichever_allocation_it_comes() -> Result<()> {
    type Pattern<'a> = &'a dyn Fn(&Batch) -> Result<KeyRanges>;
    const TOKENS: usize = 1 << 15;
    let runtime = Runtime::new(Cpu::builder().threads(1).build()?);
    let (slots, parents) = (Vec::from_iter(0..TOKENS as i64), vec![-1; TOKENS]);
    let plan = |seqs: usize, ranges: Pattern<'_>| {
        let (attention, mut batch) =
            (Attention::new(&runtime, spec().with_key_ranges(2))?, Batch::new());
        for _ in 0..seqs {
            batch.push_paged(
                Sequence::new(TOKENS / seqs, TOKENS / seqs + 300),
                0..(TOKENS / seqs / 16 + 19) as i32,
            );
        }
        batch.set_key_ranges(ranges(&batch)?);
        attention.plan_append(&slots)?;
        attention.plan(&batch, Mask::causal()).map(drop)
    };
    let patterns: [Pattern<'_>; 2] =
        [&|batch| KeyRanges::first_keys_and_window(batch, 4, 100), &|batch| {
            KeyRanges::from_parents(batch, &parents)
        }];
    for (seqs, ranges) in [1, TOKENS / 4].into_iter().zip(patterns) {
        plan(seqs, ranges)?;
        for granted in 0.. {
            LARGE_LEFT.set(granted);
            let result = plan(seqs, ranges);
            LARGE_LEFT.set(usize::MAX);
            match result {
                Err(Error::Device(DeviceError::OutOfMemory { .. })) => {}
                other => {
                    assert_eq!((other, granted > 0), (Ok(()), true));
                    break;
                }
            }
        }
    }
    Ok(())
}
