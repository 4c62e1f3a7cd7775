//! Sums over many keys keep their small terms, and their bits.

use heedful::{DType, KvFormat, Mask, Runtime, Spec};
use heedful_conformance::{Case, CaseSequence, Check, HostTensor, Recipe};

use crate::{Outcome, attention::check, edited::Edited, runtime};

const DIM: usize = 16;

/// Equal queries on keys with these scores, whose values all lie near 1 but for key 0's zeros.
fn case_of(dtype: DType, tokens: usize, scores: &[f32]) -> Outcome<Case> {
    let keys = [scores.len(), 1, DIM];
    let q = HostTensor::from_fn(dtype, &[tokens, 1, DIM], |i| f32::from(i % DIM == 0))?;
    let k = HostTensor::from_fn(dtype, &keys, |i| scores[i / DIM])?;
    let v = HostTensor::from_fn(dtype, &keys, |i| {
        f32::from(i >= DIM) * (1.0 + (i % 97) as f32 / 194.0)
    })?;
    let mut case = Case::new([q, k, v], vec![CaseSequence::new(tokens, scores.len())]);
    case.scale = Some(1.0);
    Ok(case)
}

fn normal_scores(keys: usize) -> Outcome<Vec<f32>> {
    Ok(HostTensor::random(DType::F32, &[keys], 1)?.to_f32())
}

pub fn a_long_tail_beside_one_high_score_counts_in_f32() -> Outcome {
    let mut scores = normal_scores(1 << 16)?;
    // The tail's share is then 4 times the tolerance, in terms that each vanish beside the first.
    scores[0] = 20.0;
    for tokens in [1, 17] {
        let mut case = case_of(DType::F32, tokens, &scores)?;
        // That leaves prefill unsplit, as a long prompt is.
        case.invariant = tokens > 1;
        check(case, &runtime()?)?;
    }
    Ok(())
}

pub fn tensor_cores_do_not_drift_over_a_long_prompt() -> Outcome {
    // A prompt with this many tiles is not split. Only its last tile is run, which comes first.
    let (tokens, scores) = (256 * 128, normal_scores(1 << 19)?);
    let runtime = Runtime::new(Edited::replacing(
        "KV_HEADS < list.size();",
        "KV_HEADS < min(list.size(), 1);",
    )?)
    .with_self_check(false);
    let case = case_of(DType::F16, tokens, &scores)?;
    let (out, expected) = (case.run(&runtime)?.out.to_f32(), case.reference_rows(&[(0, 0)])?.out);
    for (&found, expected) in out[(tokens - 1) * DIM..].iter().zip(expected) {
        // An unbroken sum loses several times as much, and in proportion to its length.
        assert!((f64::from(found) / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
    }
    Ok(())
}

pub fn scores_that_keep_rising_are_rescaled() -> Outcome {
    let runtime = runtime()?;
    for dtype in [DType::F16, DType::BF16] {
        // Slopes around the slack of a tile, and a base too large to fuse with the scale.
        for (start, slope) in [(0.0, 0.05), (-20.0, 0.2), (3000.0, 0.1), (-30000.0, 0.1)] {
            let scores = Vec::from_iter((0..400).map(|key| start + slope * key as f32));
            let mut case = case_of(dtype, 40, &scores)?;
            case.mask = Mask::causal();
            check(case, &runtime)?;
        }
    }
    Ok(())
}

pub fn an_invariant_row_has_its_bits_across_spans() -> Outcome {
    let runtime = runtime()?;
    let spec = |dtype| Spec::new(2, 1, 32, dtype).paged(16).with_invariant();
    for spec in [
        spec(DType::F16),
        spec(DType::F32).with_alibi(),
        spec(DType::BF16).with_kv_format(KvFormat::Q8_0).with_key_ranges(3),
        spec(DType::F16).with_key_lists(40, 16),
    ] {
        let mut sequence = CaseSequence::new(40, 1300);
        sequence.k_offset = 77;
        let mut recipe = Recipe::new(spec, Mask::sliding_window(1100), vec![sequence]);
        recipe.check = Some(Check::Cuts);
        recipe.case()?.verify(&runtime).map_err(|error| format!("{spec:?}: {error}"))?;
    }
    Ok(())
}
