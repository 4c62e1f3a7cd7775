//! What holds of the CPU kernels for any batch.

use heedful::{
    Cpu, DType, KvFormat, KvLayout, KvType, KvTypes, Mask, Products, Result, Runtime, SimdLevel,
    Spec, limits::MAX_HEAD_DIM,
};
use heedful_conformance::{
    Case, CaseSequence, Check, HostTensor, Recipe, Suite, compare_lse, compare_out, strategies,
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::{cpu, hidden, linear::*};

type Property = fn(SimdLevel) -> Result<()>;

pub const ALL: &[(&str, Property)] = named![
    the_suite_passes,
    paged_equals_contiguous,
    packed_equals_separate,
    decode_equals_the_last_row_of_prefill,
    a_head_that_ends_within_a_block_is_invariant,
    bits_do_not_depend_on_page_order,
    bits_do_not_depend_on_the_thread_count,
    poison_in_unused_memory_changes_no_bit,
    a_hidden_value_changes_no_bit,
    a_repeated_entry_counts_once,
    any_few_rows_are_right_on_a_long_context,
    linear_attention_passes_the_suite,
    a_states_bits_do_not_depend_on_the_thread_count,
    a_decaying_state_never_holds_a_subnormal,
    a_decode_has_the_bits_of_a_prompts_token,
    the_largest_heads_are_right_in_every_format,
];

fn for_all<S: Strategy>(
    seed: u64,
    strategy: S,
    holds: impl Fn(S::Value) -> Result<()>,
) -> Result<()> {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(seed), None);
    let config = Config { cases: 12, rng_seed, failure_persistence, ..Config::default() };
    TestRunner::new(config).run(&strategy, |value| Ok(holds(value)?)).unwrap();
    Ok(())
}

fn recipes(page_size: Option<usize>) -> impl Strategy<Value = Recipe> {
    strategies::specs_with(&[]).prop_flat_map(move |mut spec| {
        spec.page_size = page_size;
        strategies::recipes(spec)
    })
}

/// Consecutive indices of a tensor's first axis.
fn slice(tensor: &HostTensor, first: usize, len: usize) -> &[u8] {
    let step = tensor.shape()[1..].iter().product::<usize>() * tensor.dtype().size();
    &tensor.bytes()[first * step..][..len * step]
}

fn the_suite_passes(level: SimdLevel) -> Result<()> {
    // Real sizes try the planner, which all levels share, and are slow under an emulator.
    let suite =
        Suite::new().waive("real sizes").waive("linear attention").cases(128).cases_per_spec(3);
    let report = suite.run(&cpu(level, 2)?)?;
    assert!(report.conforms(), "{report}");
    Ok(())
}

fn paged_equals_contiguous(level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    for_all(1, (recipes(None), 1..40usize), |(recipe, page_size)| {
        let contiguous = recipe.case()?;
        let (mut paged, mut first_key) = (contiguous.clone(), 0);
        // The first key, and the number of keys, of each page.
        let mut pages = Vec::new();
        for sequence in &mut paged.sequences {
            for key in (0..sequence.seq_len).step_by(page_size) {
                sequence.pages.push(pages.len() as i64);
                pages.push((first_key + key, page_size.min(sequence.seq_len - key)));
            }
            first_key += sequence.seq_len;
        }
        for tensor in [&mut paged.k, &mut paged.v] {
            let shape = [pages.len(), page_size, tensor.shape()[1], tensor.shape()[2]];
            let page_bytes = shape[1..].iter().product::<usize>() * tensor.dtype().size();
            let mut bytes = vec![0xFF; pages.len() * page_bytes];
            for (page, &(first, len)) in bytes.chunks_mut(page_bytes).zip(&pages) {
                let keys = slice(tensor, first, len);
                page[..keys.len()].copy_from_slice(keys);
            }
            *tensor = HostTensor::from_bytes(tensor.dtype(), &shape, bytes)?;
        }
        paged.paged = Some(KvLayout::TokenMajor);
        assert_eq!(paged.run(&runtime)?, contiguous.run(&runtime)?);
        Ok(())
    })
}

fn always_passes(check: Check, page_size: Option<usize>, level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    for_all(2, recipes(page_size), |recipe| {
        Recipe { check: Some(check), ..recipe }.case()?.verify(&runtime)
    })
}

fn packed_equals_separate(level: SimdLevel) -> Result<()> {
    always_passes(Check::BatchMates, None, level)
}

fn bits_do_not_depend_on_page_order(level: SimdLevel) -> Result<()> {
    always_passes(Check::PageOrder, Some(5), level)
}

/// In f32 the two agree on `lse` to f32's tolerance, whatever the inputs' type.
fn decode_equals_the_last_row_of_prefill(level: SimdLevel) -> Result<()> {
    let runtime = Runtime::new(Cpu::builder().simd(level).products(Products::F32).build()?);
    let inputs = (strategies::specs_with(&[]), strategies::masks(), 13..70usize, any::<u64>());
    for_all(3, inputs, |(mut spec, mask, len, seed)| {
        (spec.mask, spec.bias, spec.v_head_dim) = (false, false, spec.v_head_dim.max(8));
        let prefill = Case::random(spec, mask, &[(len, len)], seed)?;
        let mut decode = prefill.clone();
        let last_query = slice(&prefill.q, len - 1, 1).to_vec();
        decode.q =
            HostTensor::from_bytes(spec.dtype, &[1, spec.q_heads, spec.head_dim], last_query)?;
        decode.sequences[0].query_len = 1;

        let (whole, last) = (prefill.run(&runtime)?, decode.run(&runtime)?);
        let last_row = |tensor: &HostTensor| -> Vec<f64> {
            let values = tensor.dtype().decode_all(slice(tensor, len - 1, 1));
            values.into_iter().map(f64::from).collect()
        };
        let out = compare_out(spec.dtype, &last.out.to_f32(), &last_row(&whole.out));
        let lse = compare_lse(DType::F32, &last.lse.to_f32(), &last_row(&whole.lse));
        assert!(out.passed() && lse.passed(), "out: {out}; lse: {lse}");
        Ok(())
    })
}

fn is_invariant(runtime: &Runtime<Cpu>, spec: Spec, sequence: CaseSequence) -> Result<()> {
    let recipe = Recipe::new(spec.with_invariant(), Mask::causal(), vec![sequence]);
    Recipe { check: Some(Check::Cuts), ..recipe }.case()?.verify(runtime)
}

fn a_head_that_ends_within_a_block_is_invariant(level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    for (head_dim, v_head_dim) in [(31, 33), (33, 31), (48, 72), (80, 63), (100, 100), (575, 40)] {
        let spec = Spec::new(4, 2, head_dim, DType::F32).with_v_head_dim(v_head_dim);
        is_invariant(&runtime, spec, CaseSequence::new(20, 140))?;
    }
    Ok(())
}

/// These have enough work to wake every thread, which the drawn cases seldom do.
fn bits_do_not_depend_on_the_thread_count(level: SimdLevel) -> Result<()> {
    let spec = Spec::new(8, 4, 32, DType::F16).paged(16).with_sinks();
    let batches: [&[_]; 5] = [
        &[(1, 4100)],
        &[(11, 2100)],
        &[(3000, 3)],
        &[(150, 150)],
        &[(1, 2100), (24, 1100), (1, 3), (70, 70)],
    ];
    for lens in batches {
        let case = Case::random(spec, Mask::causal(), lens, 4)?;
        let on_one = case.run(&cpu(level, 1)?)?;
        let comparison = case.spot_check(&on_one.out.to_f32(), 16)?;
        assert!(comparison.passed(), "{comparison}");
        for threads in [2, 3, 16] {
            assert_eq!(case.run(&cpu(level, threads)?)?, on_one, "{threads} threads, {lens:?}");
        }
    }
    Ok(())
}

fn poison_in_unused_memory_changes_no_bit(level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    let spec = Spec::new(4, 2, 24, DType::F16).paged(16);
    let lens = [(1, 37), (19, 45), (3, 3), (0, 5), (2, 0)];
    for_all(5, (strategies::masks(), any::<u64>()), |(mask, seed)| {
        let mut recipe = Recipe::new(spec, mask, lens.map(|(m, n)| CaseSequence::new(m, n)).into());
        recipe.seed = seed;
        let poisoned = recipe.case()?;
        let mut clean = poisoned.clone();
        for tensor in [&mut clean.k, &mut clean.v] {
            let values = tensor.to_f32();
            assert!(values.iter().any(|value| value.is_nan()));
            let cleaned = |index: usize| if values[index].is_nan() { 0.0 } else { values[index] };
            *tensor = HostTensor::from_fn(spec.dtype, tensor.shape(), cleaned)?;
        }
        assert_eq!(poisoned.run(&runtime)?, clean.run(&runtime)?);
        Ok(())
    })
}

fn a_hidden_value_changes_no_bit(level: SimdLevel) -> Result<()> {
    hidden::a_hidden_value_changes_no_bit(&cpu(level, 2)?, DType::F32)
}

fn a_repeated_entry_counts_once(level: SimdLevel) -> Result<()> {
    hidden::a_repeated_entry_counts_once(&cpu(level, 16)?)
}

/// Decode has a loop for each count of rows, and prefill must give the bits of each.
fn any_few_rows_are_right_on_a_long_context(level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    let formats = KvFormat::BLOCKS.iter().cycle();
    for (rows, &format) in (1..=14).chain([17, 23, 40, 41]).zip(formats) {
        let (plain, blocks) =
            (Spec::new(2, 2, 20 + 7 * rows, DType::F32), Spec::new(2, 2, 64, DType::F32));
        for spec in [plain.with_v_head_dim(300 - 7 * rows), blocks.with_kv_format(format)] {
            is_invariant(&runtime, spec, CaseSequence::new(rows, 270))?;
        }
    }
    Ok(())
}

/// The suite draws only the sizes that the GPUs take too.
fn the_largest_heads_are_right_in_every_format(level: SimdLevel) -> Result<()> {
    let runtime = cpu(level, 2)?;
    let in_groups = KvType { dtype: DType::I8, format: KvFormat::Scaled { groups: 32 } };
    let dtypes = [DType::F32, DType::BF16, DType::F16].into_iter().cycle();
    for (stored, dtype) in KvType::named().chain([in_groups]).zip(dtypes) {
        let spec = KvTypes { k: stored, v: stored }.apply(Spec::new(2, 1, MAX_HEAD_DIM, dtype));
        let sequences = vec![CaseSequence::new(1, 40), CaseSequence::new(24, 40)];
        let recipe = Recipe::new(spec.paged(8), Mask::causal(), sequences);
        Recipe { check: Some(Check::Append), ..recipe }.case()?.verify(&runtime)?;
    }
    Ok(())
}
