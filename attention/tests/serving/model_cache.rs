//! A model's cache gives each token the keys of its own history, whatever happens around it.

use std::collections::HashMap;

use heedful::{
    Bucket, Cpu, DType, Mask, ModelCache, Result, Runtime, Spec, Step, Tensor, TensorMut,
    bucket::{BucketSet, Ladder},
    model::Layer,
    prefill::{self, Layout, Prompt},
};

use crate::{assert_refused, scalars};

const WINDOW: usize = 5;

fn spec() -> Spec {
    Spec::new(1, 1, 1, DType::F32).paged(4)
}

fn cache(layers: &[Layer], pages: usize) -> ModelCache<Cpu> {
    ModelCache::new(&Runtime::cpu().unwrap(), layers, pages).unwrap()
}

/// With queries of zero, each output is the mean of the values that its token sees.
fn means(step: &mut Step<'_, Cpu>, layer: usize, values: &[f32]) -> Result<Vec<f32>> {
    let zeros = vec![0.0; values.len()];
    let (q, mut out) = (scalars(&zeros), zeros.clone());
    step.attend(layer, q, q, scalars(values), TensorMut::from_slice(&mut out, q.shape())?)
        .map(|()| out)
}

#[test]
fn forks_rejected_drafts_windows_and_cancelled_steps_never_change_a_history() -> Result<()> {
    let masks = [Mask::causal(), Mask::sliding_window(WINDOW), Mask::causal()];
    let mut cache = cache(&masks.map(|mask| Layer::new(spec(), mask)), 24);
    let (mut rng, mut histories) = (fastrand::Rng::with_seed(0), HashMap::<u64, Vec<f32>>::new());
    for _ in 0..600 {
        let (id, other) = (rng.u64(..5), rng.u64(..5));
        match rng.u8(..8) {
            0 if cache.fork(id, other).is_ok() => {
                histories.insert(other, histories.get(&id).cloned().unwrap_or_default());
            }
            1 => (cache.free(id), histories.remove(&id)).0,
            2 => {
                let kept = cache.seq_len(id).saturating_sub(rng.usize(..4));
                if cache.truncate(id, kept).is_ok() {
                    histories.entry(id).or_default().truncate(kept);
                }
            }
            _ => {}
        }
        let mut sequences = Vec::from_iter((0..5).map(|id| (id, rng.usize(..6))));
        sequences.retain(|&(_, tokens)| tokens > 0 && rng.bool());
        if !cache.fits(&sequences) {
            assert_refused(cache.step(&sequences), "more pages");
            continue;
        }
        let mut after = histories.clone();
        let mut tokens = Vec::new();
        for &(id, new) in &sequences {
            let history = after.entry(id).or_default();
            tokens.extend((history.len()..).take(new).map(|position| (id, position)));
            history.extend((0..new).map(|_| rng.f32()));
        }
        let mut step = cache.step(&sequences)?;
        assert!(step.positions().iter().copied().eq(tokens.iter().map(|token| token.1 as i64)));
        let is_cancelled = rng.u8(..6) == 0;
        for layer in 0..if is_cancelled { 2 } else { 3 } {
            let value = |x: &f32| x + layer as f32;
            let values = Vec::from_iter(tokens.iter().map(|(id, at)| value(&after[id][*at])));
            for (mean, &(id, at)) in means(&mut step, layer, &values)?.into_iter().zip(&tokens) {
                let first = if layer == 1 { (at + 1).saturating_sub(WINDOW) } else { 0 };
                let seen = &after[&id][first..=at];
                assert!(
                    (mean - seen.iter().map(value).sum::<f32>() / seen.len() as f32).abs() < 1e-4
                );
            }
        }
        if is_cancelled {
            step.cancel();
        } else {
            step.finish()?;
            histories = after;
        }
    }
    (0..5).for_each(|id| cache.free(id));
    assert_eq!(cache.free_pages(), 24);
    Ok(())
}

#[test]
fn a_step_that_skips_a_layer_is_taken_back_and_never_in_silence() -> Result<()> {
    let mut cache = cache(&[Layer::new(spec(), Mask::causal()); 2], 2);
    let mut step = cache.step(&[(0, 1)])?;
    means(&mut step, 0, &[1.0])?;
    assert_refused(step.finish(), "before layer 1");
    means(&mut cache.step(&[(0, 1)])?, 1, &[1.0])?;
    assert_refused(cache.step(&[(0, 1)]), "before layer 0");
    assert_eq!((cache.seq_len(0), cache.free_pages()), (0, 2));
    assert_refused(cache.step(&[(0, 1), (0, 1)]), "comes twice");
    Ok(())
}

#[test]
fn a_refused_layer_has_stored_nothing() -> Result<()> {
    let mut cache = cache(&[Layer::new(spec().with_sinks(), Mask::causal())], 1);
    let mut step = cache.step(&[(0, 1)])?;
    assert_refused(means(&mut step, 0, &[1.0]), "sinks");
    assert_refused(step.finish(), "before layer 0");
    Ok(())
}

#[test]
fn a_checkpoints_scales_belong_to_the_cache_and_not_to_a_step() -> Result<()> {
    let layers = [Layer::new(spec().with_kv_dtype(DType::I8), Mask::causal())];
    assert_refused(means(&mut cache(&layers, 1).step(&[(0, 1)])?, 0, &[0.75]), "no scale");

    let runtime = Runtime::cpu()?;
    let builder = ModelCache::builder(&runtime, &layers).pages(1);
    let mut cache = builder.each_cache(|_, cache| cache.with_scales(1.0, 0.25)).build()?;
    let (mut step, mut out) = (cache.step(&[(0, 1)])?, [0.0]);
    let x = Tensor::from_slice(&[0.0], &[1, 1, 1])?;
    let out = TensorMut::from_slice(&mut out, &[1, 1, 1])?;
    assert_refused(step.attend_with(0, x, x, x, out, |inputs| inputs.v_scale(2.0)), "each_cache");
    assert_eq!(means(&mut step, 0, &[0.75])?, [0.75]);
    step.finish()
}

#[test]
fn siblings_fit_in_just_the_pages_that_they_need() -> Result<()> {
    let mut cache = cache(&[Layer::new(spec(), Mask::causal())], 2);
    means(&mut cache.step(&[(0, 2)])?, 0, &[1.0, 2.0])?;
    cache.fork(0, 1)?;
    assert_eq!(means(&mut cache.step(&[(0, 1), (1, 1)])?, 0, &[3.0, 6.0])?, [2.0, 3.0]);
    Ok(())
}

#[test]
fn a_layer_reads_the_cache_that_it_shares_and_spans_reach_only_their_layers() -> Result<()> {
    let mut layers = [Layer::new(spec(), Mask::causal()); 3];
    (layers[1].shares_cache, layers[2].image_spans) = (true, true);
    let mut cache = cache(&layers, 1);
    let mut step = cache.step_with_spans(&[(0, 2)], &[Vec::from_iter(Some(0..2))])?;
    let (q, mut out) = (Tensor::from_slice(&[0.0; 2], &[2, 1, 1])?, [0.0; 2]);
    let mut shared = |step: &mut Step<'_, Cpu>| {
        step.attend(1, q, None, None, TensorMut::from_slice(&mut out, &[2, 1, 1])?).map(|()| out)
    };
    assert_refused(shared(&mut step), "after layer 0");
    assert_eq!(means(&mut step, 0, &[2.0, 4.0])?, [2.0, 3.0]);
    assert_eq!(shared(&mut step)?, [2.0, 3.0]);
    assert_eq!(means(&mut step, 2, &[2.0, 4.0])?, [3.0, 3.0]);
    step.finish()
}

#[test]
fn a_group_is_served_in_its_own_layout_and_must_agree_with_the_cache() -> Result<()> {
    let buckets = BucketSet::builder(Bucket::new(2, 4, 4, 8))
        .merged_prefill(&Ladder::new([4])?, &Ladder::new([4])?)
        .build()?;
    let (runtime, layers) = (Runtime::cpu()?, [Layer::new(spec(), Mask::causal())]);
    let mut cache = ModelCache::builder(&runtime, &layers).pages(4).buckets(&buckets).build()?;
    let group = &prefill::group_as(Layout::Merged, &[2, 1].map(Prompt::new), &buckets)?[0];
    let mut step = cache.step_in(group, |prompt| 10 + prompt as u64)?;
    assert_eq!(means(&mut step, 0, &[2.0, 4.0, 8.0, f32::NAN])?, [2.0, 3.0, 8.0, 0.0]);
    step.finish()?;
    assert_refused(cache.step_in(group, |prompt| 10 + prompt as u64), "sequence 10 has 2");
    Ok(())
}
