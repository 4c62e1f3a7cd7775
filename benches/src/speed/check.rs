//! Comparing sampled rows of a step's output with the f64 reference.

use heedful::{Backend, DType, Error, Result};
use heedful_conformance::{Case, CaseSequence, Comparison, HostTensor, compare_out};

use super::{LoadedWorkload, Workload, host_data::HostData, workload::Placed};
use crate::noise::{KvNoise, Noise};

const MAX_ROWS: usize = 96;
/// Sampling stops once the reference has read this many elements of K and V.
const MAX_ELEMENTS: usize = 1 << 24;

/// One head of one token of one layer.
#[derive(Debug, Clone, Copy)]
struct Row {
    layer: usize,
    token: usize,
    head: usize,
}

impl<D: Backend> LoadedWorkload<D> {
    /// Compares rows of the last [`run`](Self::run)'s output with the reference: the last row, the
    /// first, and some at random. A wrong result is an [`Error::SelfCheck`].
    pub fn verify(&mut self) -> Result<Comparison> {
        let (mut actual, mut expected, mut elements) = (Vec::new(), Vec::new(), 0);
        let sequences = Vec::from_iter(self.workload.placed());
        for row in sample(&self.workload) {
            let sequence = sequences.partition_point(|seq| seq.first_token <= row.token) - 1;
            let case = row_alone(&self.workload, &self.data, sequences[sequence], row)?;
            expected.extend(case.reference()?.out);
            actual.extend(self.output(row.layer, row.token, row.head)?);
            elements += case.k.shape()[0] * (case.k.shape()[2] + case.v.shape()[2]);
            if elements > MAX_ELEMENTS {
                break;
            }
        }
        let comparison = compare_out(self.workload.spec().dtype, &actual, &expected);
        if comparison.passed() {
            return Ok(comparison);
        }
        let (actual, expected) = (comparison.actual, comparison.expected);
        Err(Error::SelfCheck(format!(
            "the result is wrong: an element is {actual:?}, but the reference has {expected:?}"
        )))
    }
}

fn sample(workload: &Workload) -> impl Iterator<Item = Row> + use<> {
    let (layers, tokens, heads) = (workload.layers, workload.tokens(), workload.spec().q_heads);
    let last = Row { layer: layers - 1, token: tokens - 1, head: heads - 1 };
    let mut rng = fastrand::Rng::with_seed(0);
    let random = std::iter::repeat_with(move || Row {
        layer: rng.usize(..layers),
        token: rng.usize(..tokens),
        head: rng.usize(..heads),
    });
    [last, Row { layer: 0, token: 0, head: 0 }].into_iter().chain(random).take(MAX_ROWS)
}

/// A case of one query and one head, whose answer is the row's. K and V are their exact values.
fn row_alone(workload: &Workload, data: &HostData, seq: Placed, row: Row) -> Result<Case> {
    let (spec, token) = (workload.spec(), row.token - seq.first_token);
    let (kv_head, position) = (row.head / spec.group_size(), seq.position(token));
    let keys: Vec<_> = if workload.is_sparse() {
        let list = kv_head % workload.lists_per_token();
        workload.seen(seq, token, list).into_iter().flatten().collect()
    } else {
        // One more key on each side leaves it to the reference to say where the mask ends.
        let visible = seq.visible_keys(&workload.plan_mask(), token);
        (visible.start.saturating_sub(1)..seq.keys.min(visible.end + 1)).collect()
    };

    let of_keys = |noise: &KvNoise, dim| {
        let mut values = Vec::with_capacity(keys.len() * dim);
        for &key in &keys {
            let head = data.head_of(workload, seq, key, kv_head);
            noise.read_head(row.layer, head, dim, &mut values)?;
        }
        HostTensor::from_f32(DType::F32, &[keys.len(), 1, dim], &values)
    };
    let (mut q, q_head) = (Vec::new(), row.token * spec.q_heads + row.head);
    data.q.read(row.layer, q_head * spec.head_dim, spec.head_dim, &mut q)?;
    let q = HostTensor::from_f32(spec.dtype, &[1, 1, spec.head_dim], &q)?;
    let k = of_keys(&data.k, spec.head_dim)?;
    let v = of_keys(if workload.latent { &data.k } else { &data.v }, spec.v_head_dim)?;

    let mut case = Case::new([q, k, v], vec![CaseSequence::new(1, keys.len())]);
    (case.scale, case.softcap) = (workload.scale, workload.softcap);
    let of_head = |values: &Vec<f32>| HostTensor::from_f32(DType::F32, &[1], &[values[row.head]]);
    case.sinks = data.sinks.as_ref().map(of_head).transpose()?;

    // Scattered keys have no positions in a case, so their ALiBi goes into the bias.
    let mut slope = 0.0;
    if workload.is_sparse() {
        slope = data.alibi_slopes.as_ref().map_or(0.0, |slopes| slopes[row.head]);
    } else {
        case.sequences[0].q_offset = Some(position);
        case.sequences[0].k_offset = keys.first().map_or(0, |&key| key as i64);
        case.mask = workload.plan_mask();
        case.alibi_slopes = data.alibi_slopes.as_ref().map(of_head).transpose()?;
    }
    let drawn = |noise: &Noise, key| noise.value(0, row.token * workload.most_keys() + key);
    let bias = |key: usize| match &data.mask {
        Some(mask) if drawn(mask, key) == 0.0 => f32::NEG_INFINITY,
        _ => {
            let bias = data.bias.as_ref().map_or(0.0, |bias| drawn(bias, key));
            bias - slope * position.abs_diff(key as i64) as f32
        }
    };
    case.bias = Some(HostTensor::from_fn(DType::F32, &[1, 1, keys.len()], |i| bias(keys[i]))?);
    Ok(case)
}

#[cfg(test)]
mod tests {
    use heedful::{Cpu, Runtime};
    use serde_json::{Value, json};

    use super::*;
    use crate::speed::workload::tests::with;

    fn step(mut fields: Value) -> LoadedWorkload<Cpu> {
        let seqs = json!([[20, 33], [0, 5], [1, 70], [4, 2], [2, 0]]);
        let defaults = json!({"head_dim": 32, "dtype": "f32", "layers": 2, "seqs": seqs});
        for (key, value) in defaults.as_object().unwrap() {
            fields.as_object_mut().unwrap().entry(key).or_insert(value.clone());
        }
        LoadedWorkload::new(&Runtime::cpu().unwrap(), &with(fields).unwrap()).unwrap()
    }

    fn assert_passes(fields: Value) {
        let mut step = step(fields.clone());
        step.run().unwrap();
        let checked = step.verify();
        assert!(checked.as_ref().is_ok_and(|it| it.max_error < 1e-4), "{fields}: {checked:?}");
    }

    #[test]
    fn a_step_that_has_run_passes_with_any_features() {
        assert_passes(json!({}));
        assert_passes(json!({
            "softcap": 5, "sinks": true, "alibi": true, "mask": true, "bias": true, "causal": true,
            "v_head_dim": 5, "kv_dtype": "f8e4m3", "page_size": 3, "window_left": 8, "chunk": 16,
        }));
        assert_passes(json!({"mask": {"block": 8}, "bias": true, "alibi": true}));
        assert_passes(json!({"bias": {"block": 8}, "latent": true, "v_head_dim": 24}));
        for by_hand in [false, true] {
            assert_passes(json!({
                "shared_prefix": 32, "by_hand": by_hand, "page_size": 16, "causal": true,
                "seqs": [[1, 40], [3, 35], [1, 70]],
            }));
        }
    }

    #[test]
    fn sparse_and_quantized_steps_pass() {
        let lists = json!({"count": 3, "index_block": 4, "per_kv_head": true});
        for fields in [
            json!({"key_ranges": {"first": 2, "window": 5}, "alibi": true, "invariant": true}),
            json!({"key_ranges": {"spans": [[15, 25]]}, "key_lists": {"count": 9}}),
            json!({"key_lists": lists, "causal": true, "page_size": 3}),
            json!({"kv_dtype": "q8_0/q4_0", "page_size": 3}),
            json!({"kv_dtype": "i8", "head_major": true}),
            json!({"kv_dtype": "i8/q8_0", "head_major": true, "page_size": 3}),
            json!({"kv_dtype": "i8", "latent": true, "v_head_dim": 8}),
            json!({"kv_dtype": "q8_0", "latent": true, "head_dim": 64, "v_head_dim": 32}),
        ] {
            assert_passes(fields);
        }
    }

    #[test]
    fn an_output_for_other_keys_or_none_at_all_fails() {
        let window = |keys| json!({"causal": true, "window_left": keys});
        let blocks = |size| json!({"mask": {"block": size}});
        for [fields, other] in [[8, 9].map(window), [8, 9].map(blocks)] {
            let (other, mut step) = (step(other).workload, step(fields));
            assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
            step.run().unwrap();
            step.workload = other;
            assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
        }
    }
}
