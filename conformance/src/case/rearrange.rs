//! Cases that must give the same results as the case that they are made from.

use fastrand::Rng;
use heedful::{KvLayout, Result};

use crate::{Case, HostTensor, visibility::seen_keys};

/// Pages that no sequence owns.
const SPARE_PAGES: usize = 2;

impl Case {
    /// Just these sequences, in this order, with no expected values.
    pub(crate) fn select(&self, seqs: &[usize]) -> Result<Self> {
        let placed: Vec<_> = self.placed().collect();
        let chosen = || seqs.iter().map(|&seq| placed[seq]);
        let tokens = chosen().flat_map(|p| (p.first_token..).take(p.sequence.query_len));
        let tokens: Vec<_> = tokens.collect();
        let of_tokens = |tensor: &HostTensor| gather(tensor, &tokens);

        let mut case = Self { expected_out: None, expected_lse: None, ..self.clone() };
        case.sequences = chosen().map(|placed| placed.sequence.clone()).collect();
        case.q = of_tokens(&self.q)?;
        case.mask_tensor = self.mask_tensor.as_ref().map(of_tokens).transpose()?;
        case.bias = self.bias.as_ref().map(of_tokens).transpose()?;
        if self.paged.is_none() {
            let keys = chosen().flat_map(|p| (p.first_key..).take(p.sequence.seq_len));
            let keys: Vec<_> = keys.collect();
            (case.k, case.v) = (gather(&self.k, &keys)?, gather(&self.v, &keys)?);
        }
        Ok(case)
    }

    /// NaN in every key and value that no query sees by position.
    ///
    /// A cache also gets `layout`, spare pages and a new page order, and junk in each entry of the
    /// block table that no query needs. Shared pages stay shared.
    pub(crate) fn poisoned(&self, layout: KvLayout, rng: &mut Rng) -> Result<Self> {
        let spec = self.spec()?;
        let mut case = self.clone();
        let mut outer = self.k.shape()[..self.k.shape().len() - 1].to_vec();
        if let Some(page_size) = spec.page_size {
            let pages = outer[0] + SPARE_PAGES;
            case.paged = Some(layout);
            case.move_pages(pages, page_size, rng);
            outer = match layout {
                KvLayout::HeadMajor => vec![pages, spec.kv_heads, page_size],
                _ => vec![pages, page_size, spec.kv_heads],
            };
        }
        let poison = |dtype, dim| HostTensor::poison(dtype, &[&outer[..], &[dim]].concat());
        case.k = poison(spec.k_dtype, spec.head_dim)?;
        case.v = poison(spec.v_dtype, spec.v_head_dim)?;

        let mut moves = Vec::new();
        for (old, new) in self.placed().zip(case.placed()) {
            for key in seen_keys(&self.mask, old.sequence) {
                let heads = 0..spec.kv_heads;
                moves.extend(heads.map(|h| (self.kv_row(old, key, h), case.kv_row(new, key, h))));
            }
        }
        for (from, to) in moves {
            case.k.row_mut(to).copy_from_slice(self.k.row(from));
            case.v.row_mut(to).copy_from_slice(self.v.row(from));
        }
        Ok(case)
    }

    fn move_pages(&mut self, pages: usize, page_size: usize, rng: &mut Rng) {
        let mut new_ids: Vec<_> = (0..pages as i64).rev().collect();
        // A kernel that reads too far is likeliest to land on page 0, so that is often a spare.
        let shuffled = pages - usize::from(rng.bool());
        rng.shuffle(&mut new_ids[..shuffled]);
        let junk = [-1, new_ids[pages - 1], pages as i64, i32::MAX.into(), i32::MIN.into()];
        let width = self.sequences.iter().map(|s| s.pages.len()).max().unwrap_or(0) + 1;
        for sequence in &mut self.sequences {
            let keys = seen_keys(&self.mask, sequence);
            let needed = keys.start / page_size..keys.end.div_ceil(page_size);
            sequence.pages.resize(width, -1);
            for (column, page) in sequence.pages.iter_mut().enumerate() {
                let junk = junk[rng.usize(..junk.len())];
                *page = if needed.contains(&column) { new_ids[*page as usize] } else { junk };
            }
        }
    }
}

/// These indices of the first axis of a `[tokens, heads, dim]` tensor.
fn gather(tensor: &HostTensor, tokens: &[usize]) -> Result<HostTensor> {
    let (heads, dim) = (tensor.shape()[1], tensor.shape()[2]);
    let rows = tokens.iter().flat_map(|token| token * heads..(token + 1) * heads);
    let bytes = rows.map(|row| tensor.row(row)).collect::<Vec<_>>().concat();
    HostTensor::from_bytes(tensor.dtype(), &[tokens.len(), heads, dim], bytes)
}
