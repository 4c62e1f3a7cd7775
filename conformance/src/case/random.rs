//! A case of a given shape, filled with random numbers.

use fastrand::Rng;
use heedful::{
    DType, KvLayout, Mask, Result, Spec,
    limits::{MAX_KEYS, MAX_PAGES, check_spec},
};

use super::unquantized;
use crate::{Case, CaseSequence, HostTensor, ensure};

impl Case {
    /// Random inputs for sequences of `(new tokens, keys)`, with all that `spec` turns on.
    ///
    /// A paged spec gets a token-major cache with its pages in shuffled order. Scales are for
    /// each token and head.
    pub fn random(spec: Spec, mask: Mask, lens: &[(usize, usize)], seed: u64) -> Result<Self> {
        check_spec(&spec)?;
        let longest = lens.iter().map(|&(_, keys)| keys).max().unwrap_or(0);
        ensure!(longest <= MAX_KEYS, "a sequence has {longest} keys, but the limit is {MAX_KEYS}");
        let tokens = lens.iter().map(|&(tokens, _)| tokens).fold(0, usize::saturating_add);
        let page_size = spec.page_size.unwrap_or(1);
        let pages: usize = lens.iter().map(|(_, keys)| keys.div_ceil(page_size)).sum();
        ensure!(pages <= MAX_PAGES, "the keys fill {pages} pages, but the limit is {MAX_PAGES}");

        let (mut rng, plain) = (Rng::with_seed(seed), unquantized(spec));
        let mut random = |dtype, shape: &[usize]| HostTensor::random(dtype, shape, rng.u64(..));
        let kv_shape = |dim| match spec.page_size {
            Some(page_size) => vec![pages, page_size, spec.kv_heads, dim],
            None => vec![pages, spec.kv_heads, dim],
        };
        let q = random(spec.dtype, &[tokens, spec.q_heads, spec.head_dim])?;
        let k = random(plain.k_dtype, &kv_shape(spec.head_dim))?;
        let v = random(plain.v_dtype, &kv_shape(spec.v_head_dim))?;
        let sequences = lens.iter().map(|&(tokens, keys)| CaseSequence::new(tokens, keys));
        let mut case = Self::new([q, k, v], sequences.collect());
        (case.mask, case.invariant) = (mask, spec.invariant);
        case.paged = spec.page_size.map(|_| KvLayout::TokenMajor);
        case.add_random_features(&spec, longest, &mut rng)?;
        case.deal_pages(&mut rng);
        case.key_ranges = spec.key_ranges.map(|n| case.draw_key_ranges(n, &mut rng)).transpose()?;
        if let Some(lists) = spec.key_lists {
            case.key_indices = Some(case.draw_key_lists(lists, spec.kv_heads, &mut rng)?);
            case.index_block = lists.index_block;
        }
        if plain != spec {
            case.quantize(&spec, [false; 3], &mut rng)?;
        }
        Ok(case)
    }

    /// Gives each sequence of a paged case pages of its own, in shuffled order.
    pub(crate) fn deal_pages(&mut self, rng: &mut Rng) {
        if self.paged.is_some() {
            let [pages, page_size, _] = self.extent(&self.k);
            let mut free: Vec<_> = (0..pages as i64).collect();
            rng.shuffle(&mut free);
            for sequence in &mut self.sequences {
                sequence.pages = free.split_off(free.len() - sequence.seq_len.div_ceil(page_size));
            }
        }
    }

    fn add_random_features(&mut self, spec: &Spec, keys: usize, rng: &mut Rng) -> Result<()> {
        let (heads, scores) = ([spec.q_heads], [self.q.shape()[0], spec.q_heads, keys]);
        let slope = |head| (-8.0 * (head + 1) as f32 / spec.q_heads as f32).exp2();
        // Low enough to bend scores of variance 1.
        self.softcap = spec.softcap.then_some(2.0);
        if spec.sinks {
            self.sinks = Some(HostTensor::from_fn(DType::F32, &heads, |_| 5.0 * rng.f32())?);
        }
        if spec.alibi {
            self.alibi_slopes = Some(HostTensor::from_fn(DType::F32, &heads, slope)?);
        }
        if spec.mask {
            let shows = |_| f32::from(rng.u8(..4) > 0);
            self.mask_tensor = Some(HostTensor::from_fn(DType::Bool, &scores, shows)?);
        }
        if spec.bias {
            self.bias = Some(HostTensor::random(DType::F32, &scores, rng.u64(..))?);
        }
        Ok(())
    }
}
