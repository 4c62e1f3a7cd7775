//! Attention as its formula is written, one row at a time, in f64.

use heedful::{Result, Spec};

use crate::{Case, Comparison, HostTensor, case::Placed, compare_out, ensure, visibility};

/// The right answer for some rows. A row is one head of one token.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reference {
    /// `v_head_dim` values for each row.
    pub out: Vec<f64>,
    /// One value for each row.
    pub lse: Vec<f64>,
}

/// One KV head of one sequence, decoded once for all the rows that read it.
struct Head<'a> {
    placed: Placed<'a>,
    /// The first key of `k` and `v`.
    first_key: usize,
    k: Vec<f64>,
    v: Vec<f64>,
}

impl Case {
    /// The answer for every row, in the order of `[tokens, q_heads]`.
    pub fn reference(&self) -> Result<Reference> {
        let q_heads = self.spec()?.q_heads;
        let rows = (0..self.q.shape()[0] * q_heads).map(|row| (row / q_heads, row % q_heads));
        self.reference_rows(&rows.collect::<Vec<_>>())
    }

    /// Sets the expected values to the reference's.
    pub fn with_reference(self) -> Result<Self> {
        let Reference { out, lse } = self.reference()?;
        Ok(Self { expected_out: Some(out), expected_lse: Some(lse), ..self })
    }

    /// The answer for just these `(token, head)` rows, in their order.
    pub fn reference_rows(&self, rows: &[(usize, usize)]) -> Result<Reference> {
        let spec = self.spec()?;
        let (tokens, q_heads, dim) = (self.q.shape()[0], spec.q_heads, spec.v_head_dim);
        let placed: Vec<_> = self.placed().collect();
        let mut order = Vec::with_capacity(rows.len());
        for (index, &(token, head)) in rows.iter().enumerate() {
            ensure!(
                token < tokens && head < q_heads,
                "a row is token {token}, head {head}, but q has {tokens} tokens of {q_heads} heads"
            );
            let seq = placed.partition_point(|placed| placed.first_token <= token) - 1;
            order.push(((seq, head / spec.group_size()), index));
        }
        order.sort_unstable();

        let (mut out, mut lse) = (vec![0.0; rows.len() * dim], vec![0.0; rows.len()]);
        for group in order.chunk_by(|a, b| a.0 == b.0) {
            let (seq, kv_head) = group[0].0;
            let head = self.decode_head(&spec, placed[seq], kv_head);
            for &(_, index) in group {
                let scores = self.scores(&spec, &head, rows[index]);
                let out = &mut out[index * dim..][..dim];
                lse[index] = self.weigh_values(&head, rows[index].1, &scores, out);
            }
        }
        Ok(Reference { out, lse })
    }

    /// Compares `rows` rows of a whole `out` with the reference, which is cheap for any size.
    ///
    /// The first and the last row are among them, and the rest are the same on every call.
    pub fn spot_check(&self, out: &[f32], rows: usize) -> Result<Comparison> {
        let Spec { q_heads, v_head_dim: dim, dtype, .. } = self.spec()?;
        let (all, given) = (self.q.shape()[0] * q_heads, out.len());
        ensure!(given == all * dim, "out has {given} elements, but must have {}", all * dim);
        let mut rng = fastrand::Rng::with_seed(0);
        let chosen: Vec<_> = if rows >= all {
            (0..all).collect()
        } else {
            let others = std::iter::repeat_with(|| rng.usize(..all));
            [all - 1, 0].into_iter().chain(others).take(rows).collect()
        };
        let actual: Vec<_> =
            chosen.iter().flat_map(|row| out[row * dim..][..dim].to_vec()).collect();
        let rows: Vec<_> = chosen.iter().map(|row| (row / q_heads, row % q_heads)).collect();
        let mut comparison = compare_out(dtype, &actual, &self.reference_rows(&rows)?.out);
        let first_element = chosen.get(comparison.index / dim).map_or(0, |row| row * dim);
        comparison.index = first_element + comparison.index % dim;
        Ok(comparison)
    }

    fn decode_head<'a>(&self, spec: &Spec, placed: Placed<'a>, kv_head: usize) -> Head<'a> {
        let (seen, [k, v]) = (self.seen_keys(placed), self.sides());
        let first_key = seen.first().map_or(0, |keys| keys.start);
        let decode = |side, dim: usize| {
            let mut values = Vec::new();
            for key in seen.iter().cloned().flatten() {
                // Keys in a gap between ranges may have no page.
                values.resize((key - first_key) * dim, f64::NAN);
                self.decode(side, self.address(placed, key, kv_head), &mut values);
            }
            values
        };
        Head { placed, first_key, k: decode(k, spec.head_dim), v: decode(v, spec.v_head_dim) }
    }

    /// The sorted entries of a row's key list, if the case has key lists.
    fn listed(&self, token: usize, kv_head: usize) -> Option<Vec<i32>> {
        let lists = self.key_indices.as_ref()?;
        let heads = lists.shape()[1];
        let mut entries: Vec<_> = lists.indices(token * heads + kv_head % heads).collect();
        entries.sort_unstable();
        Some(entries)
    }

    /// The score of each key that a row sees, with the key's index in `head`.
    fn scores(&self, spec: &Spec, head: &Head<'_>, row: (usize, usize)) -> Vec<(usize, f64)> {
        let ((token, q_head), Placed { sequence, first_token, .. }) = (row, head.placed);
        let of_row = |tensor: &HostTensor| {
            let heads = tensor.shape()[1];
            tensor.dtype().decode_all(tensor.row(token * heads + q_head % heads))
        };
        let q = of_row(&self.q);
        let (mask, bias) = (self.mask_tensor.as_ref().map(of_row), self.bias.as_ref().map(of_row));
        let slope = self.alibi_slopes.as_ref().map(|slopes| f64::from(slopes.to_f32()[q_head]));
        let scale = self.scale.map_or((spec.head_dim as f64).sqrt().recip(), f64::from);
        let p = visibility::first_query(sequence) + (token - first_token) as i128;
        let listed = self.listed(token, q_head / spec.group_size());
        let lacks =
            |list: &Vec<i32>, key| list.binary_search(&((key / self.index_block) as i32)).is_err();

        let mut scores = Vec::new();
        for key in self.keys_of(head.placed, token - first_token).into_iter().flatten() {
            let j = i128::from(sequence.k_offset) + key as i128;
            let bias = bias.as_ref().map_or(0.0, |bias| f64::from(bias[key]));
            let masked = mask.as_ref().is_some_and(|mask| mask[key] == 0.0);
            let unlisted = listed.as_ref().is_some_and(|list| lacks(list, key));
            if unlisted || masked || bias == f64::NEG_INFINITY {
                continue;
            }
            let k = &head.k[(key - head.first_key) * spec.head_dim..];
            let dot: f64 = q.iter().zip(k).map(|(&q, k)| f64::from(q) * k).sum();
            let mut score = scale * f64::from(self.k_scale) * dot;
            if let Some(softcap) = self.softcap.map(f64::from) {
                score = softcap * (score / softcap).tanh();
            }
            if let Some(slope) = slope {
                score -= slope * (p - j).abs() as f64;
            }
            scores.push((key - head.first_key, score + bias));
        }
        scores
    }

    /// Adds each value to `out` by its probability, and returns `lse`.
    fn weigh_values(
        &self,
        head: &Head<'_>,
        q_head: usize,
        scores: &[(usize, f64)],
        out: &mut [f64],
    ) -> f64 {
        let sink = self.sinks.as_ref().map(|sinks| f64::from(sinks.to_f32()[q_head]));
        let softmax = Softmax::of(scores.iter().map(|&(_, score)| score).chain(sink));
        for &(index, score) in scores.iter().filter(|&&(_, score)| score != f64::NEG_INFINITY) {
            let weight = softmax.probability(score) * f64::from(self.v_scale);
            let v = &head.v[index * out.len()..];
            out.iter_mut().zip(v).for_each(|(out, v)| *out += weight * v);
        }
        softmax.lse()
    }
}

/// The denominator of a softmax, as `exp(shift) * sum`.
pub(crate) struct Softmax {
    shift: f64,
    sum: f64,
}

impl Softmax {
    pub fn of(scores: impl Iterator<Item = f64> + Clone) -> Self {
        let max = scores.clone().fold(f64::NEG_INFINITY, f64::max);
        let shift = if max.is_finite() { max } else { 0.0 };
        Self { shift, sum: scores.map(|score| (score - shift).exp()).sum() }
    }

    pub fn probability(&self, score: f64) -> f64 {
        (score - self.shift).exp() / self.sum
    }

    /// This is -inf for no scores, and NaN if any is.
    pub fn lse(&self) -> f64 {
        self.shift + self.sum.ln()
    }
}
