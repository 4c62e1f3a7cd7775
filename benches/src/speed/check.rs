//! Comparing sampled rows of a step's output with the f64 reference.

use heedful::{Backend, DType, Error, Result};
use heedful_conformance::{Case, CaseSequence, Comparison, HostTensor, compare_out};

use super::{Step, Workload, noise::Noise, step::HostData, workload::Lengths};

const MAX_ROWS: usize = 96;
/// Sampling stops once the reference has read this many elements of K and V.
const MAX_ELEMENTS: usize = 1 << 25;

/// One head of one token of one layer.
#[derive(Debug, Clone, Copy)]
struct Row {
    layer: usize,
    token: usize,
    head: usize,
}

/// A sequence, and where it starts among the step's tokens and pages.
struct Placed {
    lengths: Lengths,
    first_token: usize,
    first_page: usize,
}

impl<D: Backend> Step<D> {
    /// Compares rows of the last [`run`](Self::run)'s output with the reference: the last row, the
    /// first, and some at random. A wrong result is an [`Error::SelfCheck`].
    pub fn verify(&mut self) -> Result<Comparison> {
        let (mut actual, mut expected, mut elements) = (Vec::new(), Vec::new(), 0);
        let sequences = place(&self.workload);
        for row in sample(&self.workload) {
            let sequence = sequences.partition_point(|seq| seq.first_token <= row.token) - 1;
            let case = row_alone(&self.workload, &self.data, &sequences[sequence], row)?;
            expected.extend(case.reference()?.out);
            actual.extend(self.output(row.layer, row.token, row.head)?);
            elements += case.k.shape()[0] * (case.k.shape()[2] + case.v.shape()[2]);
            if elements > MAX_ELEMENTS {
                break;
            }
        }
        let comparison = compare_out(self.workload.spec.dtype, &actual, &expected);
        if comparison.passed() {
            return Ok(comparison);
        }
        let (actual, expected) = (comparison.actual, comparison.expected);
        Err(Error::SelfCheck(format!(
            "the result is wrong: an element is {actual:?}, but the reference has {expected:?}"
        )))
    }
}

fn place(workload: &Workload) -> Vec<Placed> {
    let (mut first_token, mut first_page) = (0, 0);
    let place = |&lengths: &Lengths| {
        let placed = Placed { lengths, first_token, first_page };
        first_token += lengths.tokens;
        first_page += lengths.keys.div_ceil(workload.page_size());
        placed
    };
    workload.seqs.iter().map(place).collect()
}

fn sample(workload: &Workload) -> impl Iterator<Item = Row> + use<> {
    let (layers, tokens, heads) = (workload.layers, workload.tokens(), workload.spec.q_heads);
    let last = Row { layer: layers - 1, token: tokens - 1, head: heads - 1 };
    let mut rng = fastrand::Rng::with_seed(0);
    let random = std::iter::repeat_with(move || Row {
        layer: rng.usize(..layers),
        token: rng.usize(..tokens),
        head: rng.usize(..heads),
    });
    [last, Row { layer: 0, token: 0, head: 0 }].into_iter().chain(random).take(MAX_ROWS)
}

/// A case of one query and one head, whose answer is the row's.
fn row_alone(workload: &Workload, data: &HostData, seq: &Placed, row: Row) -> Result<Case> {
    let (spec, page_size, token) =
        (workload.spec, workload.page_size(), row.token - seq.first_token);
    // One more key on each side leaves it to the reference to say where the mask ends.
    let visible = seq.lengths.visible_keys(&workload.mask, token);
    let keys = visible.start.saturating_sub(1)..seq.lengths.keys.min(visible.end + 1);

    let kv_rows = keys.clone().map(|key| {
        let entry = seq.first_page + key / page_size;
        let page = spec.page_size.map_or(entry, |_| data.pages[entry] as usize);
        (page * page_size + key % page_size) * spec.kv_heads + row.head / spec.group_size()
    });
    let of_keys =
        |noise: &Noise, dim| noise.gather(row.layer, kv_rows.clone().map(|i| i * dim), dim);
    let q_start = (row.token * spec.q_heads + row.head) * spec.head_dim;
    let q = data.q.gather(row.layer, [q_start].into_iter(), spec.head_dim)?;
    let (k, v) = (of_keys(&data.k, spec.head_dim)?, of_keys(&data.v, spec.v_head_dim)?);

    let mut sequence = CaseSequence::new(1, keys.len());
    sequence.q_offset = Some(seq.lengths.position(token));
    sequence.k_offset = keys.start as i64;
    let mut case = Case::new([q, k, v], vec![sequence]);
    case.mask = workload.mask;
    case.scale = workload.scale;
    case.softcap = spec.softcap.then_some(workload.softcap);

    let of_head = |values: &Vec<f32>| HostTensor::from_f32(DType::F32, &[1], &[values[row.head]]);
    case.sinks = data.sinks.as_ref().map(of_head).transpose()?;
    case.alibi_slopes = data.alibi_slopes.as_ref().map(of_head).transpose()?;
    let of_pairs = |noise: &Noise| {
        noise.gather(0, [row.token * workload.most_keys() + keys.start].into_iter(), keys.len())
    };
    case.mask_tensor = data.mask.as_ref().map(of_pairs).transpose()?;
    case.bias = data.bias.as_ref().map(of_pairs).transpose()?;
    Ok(case)
}

#[cfg(test)]
mod tests {
    use heedful::{Mask, Runtime, Spec};

    use super::*;

    fn step(spec: Spec, mask: Mask) -> Step<heedful::Cpu> {
        let seqs = [[20, 33], [0, 5], [1, 70], [4, 2], [2, 0]];
        let workload = Workload::new("w", spec, mask, 2, &seqs).unwrap();
        Step::new(&Runtime::cpu().unwrap(), &workload).unwrap()
    }

    #[test]
    fn a_step_that_has_run_passes_with_any_features() {
        let plain = Spec::new(6, 2, 8, DType::F32);
        let all = plain.with_softcap().with_sinks().with_alibi().with_mask().with_bias();
        let all = all.with_v_head_dim(5).with_kv_dtype(DType::F8E4M3).paged(3);
        for (spec, mask) in [(plain, Mask::full()), (all, Mask::sliding_window(9).with_chunk(16))] {
            let mut step = step(spec, mask);
            step.run().unwrap();
            assert!(step.verify().unwrap().max_error < 1e-4, "{spec:?}");
        }
    }

    #[test]
    fn an_output_for_another_mask_or_none_at_all_fails() {
        let mut step = step(Spec::new(2, 1, 8, DType::BF16), Mask::sliding_window(9));
        assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
        step.run().unwrap();
        step.workload.mask = Mask::sliding_window(10);
        assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
    }
}
