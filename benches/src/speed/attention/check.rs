//! Comparing sampled rows of a step's output with the f64 reference.

use heedful::{DType, Result};
use heedful_conformance::{Case, CaseSequence, Comparison, HostTensor, compare_out};

use super::{
    host_data::HostData,
    work::{AttentionWork, Placed},
};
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

/// Compares the last row, the first, and some at random. `output` gives the one at an index among
/// a layer's.
pub fn compare(
    work: &AttentionWork,
    data: &HostData,
    mut output: impl FnMut(usize, usize) -> Result<Vec<f32>>,
) -> Result<Comparison> {
    let (mut actual, mut expected, mut elements) = (Vec::new(), Vec::new(), 0);
    let sequences = Vec::from_iter(work.placed());
    for row in sample(work) {
        let sequence = sequences.partition_point(|seq| seq.first_token <= row.token) - 1;
        let case = row_alone(work, data, sequences[sequence], row)?;
        expected.extend(case.reference()?.out);
        actual.extend(output(row.layer, row.token * work.q_heads + row.head)?);
        elements += case.k.shape()[0] * (case.k.shape()[2] + case.v.shape()[2]);
        if elements > MAX_ELEMENTS {
            break;
        }
    }
    Ok(compare_out(work.spec().dtype, &actual, &expected))
}

fn sample(work: &AttentionWork) -> impl Iterator<Item = Row> + use<> {
    let (layers, tokens, heads) = (work.layers, work.tokens(), work.spec().q_heads);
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
fn row_alone(work: &AttentionWork, data: &HostData, seq: Placed, row: Row) -> Result<Case> {
    let (spec, token) = (work.spec(), row.token - seq.first_token);
    let (kv_head, position) = (row.head / spec.group_size(), seq.position(token));
    let keys: Vec<_> = if work.is_sparse() {
        let list = kv_head % work.lists_per_token();
        work.seen(seq, token, list).into_iter().flatten().collect()
    } else {
        // One more key on each side leaves it to the reference to say where the mask ends.
        let visible = seq.visible_keys(&work.plan_mask(), token);
        (visible.start.saturating_sub(1)..seq.keys.min(visible.end + 1)).collect()
    };

    let of_keys = |noise: &KvNoise, dim| {
        let mut values = Vec::with_capacity(keys.len() * dim);
        for &key in &keys {
            let head = data.head_of(work, seq, key, kv_head);
            noise.read_head(row.layer, head, dim, &mut values)?;
        }
        HostTensor::from_f32(DType::F32, &[keys.len(), 1, dim], &values)
    };
    let start = (row.layer, (row.token * spec.q_heads + row.head) * spec.head_dim);
    let q = data.q.gather(spec.dtype, &[1, 1, spec.head_dim], [start], spec.head_dim)?;
    let k = of_keys(&data.k, spec.head_dim)?;
    let v = of_keys(if work.latent { &data.k } else { &data.v }, spec.v_head_dim)?;

    let mut case = Case::new([q, k, v], vec![CaseSequence::new(1, keys.len())]);
    (case.scale, case.softcap) = (work.scale, work.softcap);
    let of_head = |values: &Vec<f32>| HostTensor::from_f32(DType::F32, &[1], &[values[row.head]]);
    case.sinks = data.sinks.as_ref().map(of_head).transpose()?;

    // Scattered keys have no positions in a case, so their ALiBi goes into the bias.
    let mut slope = 0.0;
    if work.is_sparse() {
        slope = data.alibi_slopes.as_ref().map_or(0.0, |slopes| slopes[row.head]);
    } else {
        case.sequences[0].q_offset = Some(position);
        case.sequences[0].k_offset = keys.first().map_or(0, |&key| key as i64);
        case.mask = work.plan_mask();
        case.alibi_slopes = data.alibi_slopes.as_ref().map(of_head).transpose()?;
    }
    let drawn = |noise: &Noise, key| noise.value(0, row.token * work.most_keys() + key);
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
