//! Tensors that no one binding or buffer holds, and grids that no one axis holds.

use std::iter;

use heedful::{
    AppendTensors, Attention, Batch, DType, Device, DeviceTensor, Inputs, KvFormat, Mask, Runtime,
    Sequence, Spec, Tensor, TensorMut,
    hal::{
        View, ViewMut,
        wgpu::{Wgpu, WgpuMemory, v31},
    },
};
use heedful_conformance::{Case, CaseSequence, Check, Recipe, Staging, Suite};

use crate::{Outcome, attention::passes, devices};

/// Odd sizes, so that rows straddle words, bindings and buffers.
fn awkward_spec() -> Spec {
    let spec = Spec::new(6, 2, 21, DType::F16).with_v_head_dim(19);
    spec.with_sinks().with_alibi().with_mask().with_bias()
}

fn awkward_paged_spec() -> Spec {
    awkward_spec().paged(5).with_kv_dtype(DType::F8E4M3)
}

/// It has all nine inputs, so three of them have no binding.
fn crowded_spec() -> Spec {
    let spec = awkward_paged_spec().with_k_format(KvFormat::Scaled { groups: 3 });
    spec.with_v_format(KvFormat::Scaled { groups: 1 }).with_key_ranges(3).with_key_lists(90, 3)
}

fn blocks_spec() -> Spec {
    let spec = Spec::new(4, 2, 96, DType::BF16).with_v_head_dim(32).with_key_lists(20, 1);
    spec.with_k_format(KvFormat::Q8_0).with_v_format(KvFormat::Q4_0)
}

pub fn the_suite_passes_with_small_bindings_and_buffers() -> Outcome {
    let suite = Suite::new().specs([awkward_spec(), awkward_paged_spec(), crowded_spec()]);
    let suite = suite.cases(24).cases_per_spec(8).seed(3).waive("real sizes");
    passes(suite, devices::cramped(256 << 10)?)
}

pub fn staging_changes_no_bit() -> Outcome {
    let (cramped, roomy) =
        (devices::runtime(devices::cramped(64 << 10)?), devices::runtime(devices::least()?));
    let long = [(1, 1800), (280, 20), (0, 9), (33, 300)];
    let short = [(1, 3000), (3, 20), (0, 9), (9, 300)];
    for (spec, sequences, check) in [
        (awkward_spec(), long, Some(Check::Merge)),
        (awkward_paged_spec(), long, Some(Check::Append)),
        (crowded_spec(), short, Some(Check::Append)),
        (blocks_spec(), short, None),
    ] {
        let sequences = sequences.map(|(tokens, keys)| CaseSequence::new(tokens, keys));
        let mut recipe = Recipe::new(spec, Mask::full().with_window_left(1700), sequences.into());
        recipe.staging.extend([Staging::Misaligned, Staging::OddStrides]);
        recipe.check = check;
        let case = recipe.case()?;
        let results = case.run(&cramped)?;
        case.judge(&cramped, &results)?;
        assert!(results == case.run(&roomy)?);
    }
    Ok(())
}

const PAGE_SIZE: usize = 16;
const DIM: usize = 64;
const PAGE_BYTES: usize = PAGE_SIZE * DIM * size_of::<f32>();

/// Appends a sequence's keys to `pages` of `cache`, and attends to them there.
fn serve_from(runtime: &Runtime<Wgpu>, cache: &mut WgpuMemory, pages: [usize; 3]) -> Outcome {
    let (device, spec) = (runtime.device(), Spec::new(2, 1, DIM, DType::F32));
    let mut case = Case::random(spec, Mask::causal(), &[(7, 3 * PAGE_SIZE)], 1)?;
    case.v = case.k.clone();
    let attention = Attention::new(runtime, spec.paged(PAGE_SIZE))?;
    let shape = [View::new(cache).byte_len() / PAGE_BYTES, PAGE_SIZE, 1, DIM];

    let slots = pages.iter().flat_map(|page| page * PAGE_SIZE..(page + 1) * PAGE_SIZE);
    let append = attention.plan_append(&Vec::from_iter(slots.map(|slot| slot as i64)))?;
    let target = TensorMut::new(ViewMut::new(&mut *cache), DType::F32, &shape)?;
    append.write(AppendTensors::new(case.k.upload(device)?.view(), target), None)?;
    for (page, expected) in pages.into_iter().zip(case.k.bytes().chunks(PAGE_BYTES)) {
        let mut found = [0; PAGE_BYTES];
        device.read(
            View::new(cache).slice(page * PAGE_BYTES..(page + 1) * PAGE_BYTES)?,
            &mut found,
        )?;
        assert!(found == expected, "page {page} does not hold its keys");
    }

    let mut batch = Batch::new();
    batch.push_paged(Sequence::new(7, 3 * PAGE_SIZE), pages.map(|page| page as i64));
    let (q, kv) = (case.q.upload(device)?, Tensor::new(View::new(&*cache), DType::F32, &shape)?);
    let mut out = DeviceTensor::zeros(device, DType::F32, &[7, 2, DIM])?;
    attention.plan(&batch, Mask::causal())?.run(Inputs::new(q.view(), kv, kv), out.view_mut())?;
    assert!(case.spot_check(&out.to_f32(device)?, 14)?.passed());
    Ok(())
}

pub fn a_cache_may_be_larger_than_a_default_buffer() -> Outcome {
    let runtime = devices::runtime(devices::least()?);
    let mut cache = runtime.device().alloc(300 << 20)?;
    assert_eq!(v31::buffers(&cache).count(), 2);
    serve_from(&runtime, &mut cache, [290, 1, 150].map(|mib| (mib << 20) / PAGE_BYTES))
}

/// One buffer stands for all the middle of the cache, so this takes little memory.
pub fn offsets_past_4_gib_do_not_wrap() -> Outcome {
    const PART: usize = 32 << 20;
    let runtime = devices::runtime(devices::least()?);
    let [first, middle, last] = [(); 3].map(|()| devices::callers_buffer(runtime.device(), PART));
    let middle = iter::repeat_n(middle, (1 << 32) / PART - 1);
    let mut cache = v31::adopt_buffers(iter::once(first).chain(middle).chain([last]))?;
    let wrapped = (1 << 32) / PAGE_BYTES;
    serve_from(&runtime, &mut cache, [wrapped + 5, 5, wrapped + 6])
}

pub fn a_grid_may_pass_65535_workgroups() -> Outcome {
    let (runtime, heads, tokens) = (devices::runtime(devices::least()?), 1024, 65);
    let spec = Spec::new(heads, heads, 1, DType::F32);
    let case = Case::random(spec, Mask::causal(), &vec![(1, 1); tokens], 2)?;
    // With one key, a row's output is that key's value.
    assert!(case.run(&runtime)?.out.bytes() == case.v.bytes());
    Ok(())
}
