//! Cases that must give the same results as the case that they are made from.

use std::ops::Range;

use fastrand::Rng;
use heedful::{DType, KvLayout, Result};

use super::Placed;
use crate::{Case, CaseSequence, HostTensor, visibility::first_query};

/// Pages that no sequence owns.
const SPARE_PAGES: usize = 2;

/// Some of a sequence's queries, and keys that include all which they see.
///
/// The keys start at a page, and at a block of the key lists.
#[derive(Debug, Clone)]
pub(crate) struct Piece {
    pub seq: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Case {
    pub(crate) fn whole(&self, seq: usize) -> Piece {
        let CaseSequence { query_len, seq_len, .. } = self.sequences[seq];
        Piece { seq, queries: 0..query_len, keys: 0..seq_len }
    }

    /// The pieces' tokens, as indices into Q.
    pub(crate) fn tokens_of(&self, pieces: &[Piece]) -> Vec<usize> {
        let starts: Vec<_> = self.placed().map(|placed| placed.first_token).collect();
        let tokens = |piece: &Piece| {
            let first = starts[piece.seq];
            first + piece.queries.start..first + piece.queries.end
        };
        pieces.iter().flat_map(tokens).collect()
    }

    /// A sequence for each piece, at the positions that it had, with no expected values.
    pub(crate) fn select(&self, pieces: &[Piece]) -> Result<Self> {
        let (placed, tokens): (Vec<_>, _) = (self.placed().collect(), self.tokens_of(pieces));
        let mut case = Self { expected_out: None, expected_lse: None, ..self.clone() };
        case.sequences = pieces.iter().map(|piece| self.cut(piece)).collect();
        case.q = self.q.gather(&tokens)?;
        let per_token =
            [&mut case.mask_tensor, &mut case.bias, &mut case.key_ranges, &mut case.key_indices];
        for tensor in per_token.into_iter().flatten() {
            *tensor = tensor.gather(&tokens)?;
        }
        let dropped =
            pieces.iter().flat_map(|piece| piece.queries.clone().map(|_| piece.keys.start));
        for (token, keys) in dropped.enumerate().filter(|&(_, keys)| keys > 0) {
            case.renumber_keys(token, keys);
        }
        if self.paged.is_none() {
            let keys = pieces.iter().flat_map(|piece| {
                let first = placed[piece.seq].first_key;
                first + piece.keys.start..first + piece.keys.end
            });
            let keys: Vec<_> = keys.collect();
            let scales = [&mut case.k_scales, &mut case.v_scales].into_iter().flatten();
            let scales = scales.filter(|scales| scales.shape()[0] != 1);
            for tensor in [&mut case.k, &mut case.v].into_iter().chain(scales) {
                *tensor = tensor.gather(&keys)?;
            }
        }
        Ok(case)
    }

    fn cut(&self, Piece { seq, queries, keys }: &Piece) -> CaseSequence {
        let whole = &self.sequences[*seq];
        let [_, page_size, _] = self.extent(&self.k);
        let dropped_pages = if self.paged.is_some() { keys.start / page_size } else { 0 };
        CaseSequence {
            query_len: queries.len(),
            seq_len: keys.len(),
            q_offset: Some(first_query(whole) as i64 + queries.start as i64),
            k_offset: whole.k_offset + keys.start as i64,
            pages: whole.pages[dropped_pages..].to_vec(),
        }
    }

    /// Makes one token's inputs count keys from the first that is left once some are `dropped`.
    fn renumber_keys(&mut self, token: usize, dropped: usize) {
        let rows = |tensor: &HostTensor| token * tensor.shape()[1]..(token + 1) * tensor.shape()[1];
        for tensor in [&mut self.mask_tensor, &mut self.bias].into_iter().flatten() {
            let bytes = dropped * tensor.dtype().size();
            rows(tensor).for_each(|row| tensor.row_mut(row).rotate_left(bytes));
        }
        let blocks = dropped / self.index_block;
        for (tensor, by, lowest) in
            [(&mut self.key_ranges, dropped, 0), (&mut self.key_indices, blocks, i32::MIN)]
        {
            let Some(tensor) = tensor else { continue };
            for row in rows(tensor) {
                for index in tensor.row_mut(row).as_chunks_mut().0 {
                    let moved = i32::from_le_bytes(*index).saturating_sub(by as i32);
                    *index = moved.max(lowest).to_le_bytes();
                }
            }
        }
    }

    /// NaN in every key, value and scale that no query sees by position.
    ///
    /// A cache also gets `layout`, spare pages and a new page order from `first_page` on, and junk
    /// in each entry of the block table that no query needs. Shared pages stay shared.
    pub(crate) fn poisoned(
        &self,
        layout: KvLayout,
        first_page: usize,
        rng: &mut Rng,
    ) -> Result<Self> {
        self.spec().map(drop)?;
        let (mut case, [old_pages, page_size, kv_heads]) = (self.clone(), self.extent(&self.k));
        let pages = first_page.saturating_add(old_pages + SPARE_PAGES);
        if self.paged.is_some() {
            case.paged = Some(layout);
            let tables = self.moved_pages(first_page..pages, rng);
            case.sequences.iter_mut().zip(tables).for_each(|(s, table)| s.pages = table);
        }
        // The old page, the new page and the index in both, of each key that is kept.
        let mut moves = Vec::new();
        for (placed, new) in self.placed().zip(&case.sequences) {
            for key in self.seen_keys(placed).into_iter().flatten() {
                let [old_page, index, _] = self.address(placed, key, 0);
                let new_page = new.pages.get(key / page_size).map_or(0, |&page| page as usize);
                moves.push((old_page, new_page, index));
            }
        }
        let moved = |tensor: &HostTensor| -> Result<_> {
            let ([held, page_size, heads], len) = (self.extent(tensor), tensor.row_len());
            let pages = if held == old_pages { pages } else { held };
            let shape = match case.paged {
                None => tensor.shape().to_vec(),
                Some(KvLayout::HeadMajor) => vec![pages, heads, page_size, len],
                Some(_) => vec![pages, page_size, heads, len],
            };
            let mut moved = HostTensor::poison(tensor.dtype(), &shape)?;
            for &(old_page, new_page, index) in &moves {
                for head in 0..kv_heads {
                    let from = self.row_at(tensor, [old_page, index, head]);
                    let to = case.row_at(&moved, [new_page, index, head]);
                    moved.row_mut(to).copy_from_slice(tensor.row(from));
                }
            }
            Ok(moved)
        };
        let (k, v) = (moved(&self.k)?, moved(&self.v)?);
        let scales = |scales: &HostTensor| match moves.is_empty() && self.shares_scales(scales) {
            true => HostTensor::from_fn(DType::F32, moved(scales)?.shape(), |_| 1.0),
            false => moved(scales),
        };
        let [k_scales, v_scales] = [&self.k_scales, &self.v_scales].map(|s| s.as_ref().map(scales));
        Ok(Self { k, v, k_scales: k_scales.transpose()?, v_scales: v_scales.transpose()?, ..case })
    }

    /// Each sequence's row of a block table whose pages have new ids, taken from `ids`.
    fn moved_pages(&self, ids: Range<usize>, rng: &mut Rng) -> Vec<Vec<i64>> {
        let mut new_ids: Vec<_> = ids.clone().rev().map(|id| id as i64).collect();
        // A kernel that reads too far is likeliest to land on page 0, so that is often a spare.
        let shuffled = ids.len() - usize::from(rng.bool());
        rng.shuffle(&mut new_ids[..shuffled]);
        let junk = [-1, new_ids[ids.len() - 1], ids.end as i64, i32::MAX.into(), i32::MIN.into()];
        let width = self.sequences.iter().map(|s| s.pages.len()).max().unwrap_or(0) + 1;
        let table = |placed: Placed<'_>| {
            let mut table: Vec<_> = (0..width).map(|_| junk[rng.usize(..junk.len())]).collect();
            for column in self.seen_columns(placed) {
                table[column] = new_ids[placed.sequence.pages[column] as usize];
            }
            table
        };
        self.placed().map(table).collect()
    }
}
