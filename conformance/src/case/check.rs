//! Checks that a case's fields agree. Errors use the names and shapes of a case file.

use heedful::{
    DType, KeyLists, KvLayout, Result, Spec, bail,
    limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_KEYS, MAX_OFFSET, MAX_PAGES, MAX_SEQS, check_spec},
};

use super::Placed;
use crate::{Case, CaseSequence, ensure, host_tensor::check_count, visibility};

impl Case {
    /// Checks the whole case, and gives the kind of layer that it needs.
    pub fn spec(&self) -> Result<Spec> {
        let spec = self.describe()?;
        check_spec(&spec)?;
        self.mask.check()?;
        self.check_numbers()?;
        self.check_sequences(&spec)?;
        self.check_optional_tensors(&spec)?;
        self.check.map_or(Ok(()), |check| check.applies_to(self, &spec))?;
        Ok(spec)
    }

    fn describe(&self) -> Result<Spec> {
        let (k, v, axes) = match self.paged {
            None => ("k", "v", "keys, kv_heads"),
            Some(KvLayout::HeadMajor) => ("k_cache", "v_cache", "pages, kv_heads, page_size"),
            Some(_) => ("k_cache", "v_cache", "pages, page_size, kv_heads"),
        };
        let [_, q_heads, head_dim] = self.q.sizes("q", "tokens, q_heads, head_dim")?;
        let (page_size, kv_heads) = match (self.paged, self.k.shape()) {
            (None, &[_, kv_heads, _]) => (None, kv_heads),
            (Some(KvLayout::HeadMajor), &[_, kv_heads, page_size, _])
            | (Some(_), &[_, page_size, kv_heads, _]) => (Some(page_size), kv_heads),
            _ => return Err(self.k.wrong_shape(k, &format!("{axes}, head_dim"))),
        };
        let k_outer = &self.k.shape()[..self.k.shape().len() - 1];
        if self.v.shape().split_last().is_none_or(|(_, v_outer)| v_outer != k_outer) {
            let (k_shape, v_shape) = (self.k.shape(), self.v.shape());
            bail!("{v} has shape {v_shape:?}, but must match {k}'s {k_shape:?} in {axes}");
        }
        let [k_side, v_side] = self.sides();
        let ((k_format, k_dim), (v_format, v_head_dim)) = (k_side.check(k)?, v_side.check(v)?);
        for (name, tensor, axis, size, limit) in [
            ("q", &self.q, "q_heads", q_heads, MAX_HEADS),
            ("q", &self.q, "head_dim", head_dim, MAX_HEAD_DIM),
            (k, &self.k, "kv_heads", kv_heads, MAX_HEADS),
            (k, &self.k, "page_size", page_size.unwrap_or(1), MAX_KEYS),
            (v, &self.v, "v_head_dim", v_head_dim, MAX_HEAD_DIM),
        ] {
            let shape = tensor.shape();
            ensure!(
                (1..=limit).contains(&size),
                "{name} has shape {shape:?}: {axis} is {size}, but must be from 1 to {limit}"
            );
        }
        ensure!(
            k_dim == head_dim,
            "{k} has shape {:?}, so its head_dim is {k_dim}, but must be q's, which is {head_dim}",
            self.k.shape()
        );
        ensure!(
            q_heads.is_multiple_of(kv_heads),
            "q has {q_heads} heads and {k} has {kv_heads}, but q_heads must be a multiple of \
             kv_heads"
        );
        let pages = self.k.shape()[0];
        ensure!(
            page_size.is_none() || pages <= MAX_PAGES,
            "{k} has {pages} pages, but the limit is {MAX_PAGES}"
        );
        Ok(Spec {
            q_heads,
            kv_heads,
            head_dim,
            v_head_dim,
            dtype: self.q.dtype(),
            k_dtype: self.k.dtype(),
            v_dtype: self.v.dtype(),
            k_format,
            v_format,
            page_size,
            softcap: self.softcap.is_some(),
            sinks: self.sinks.is_some(),
            alibi: self.alibi_slopes.is_some(),
            mask: self.mask_tensor.is_some(),
            bias: self.bias.is_some(),
            key_ranges: self.check_key_ranges()?,
            key_lists: self.check_key_lists(kv_heads)?,
            invariant: self.invariant,
        })
    }

    /// The most ranges that a query has, if the case has key ranges.
    pub(super) fn check_key_ranges(&self) -> Result<Option<usize>> {
        let Some(ranges) = &self.key_ranges else { return Ok(None) };
        ranges.check_dtype("key_ranges", DType::I32)?;
        let tokens = self.shape().tokens;
        let count = match *ranges.shape() {
            [held, count, 2] if held == tokens => count,
            _ => {
                let axes = format!("tokens = {tokens}, ranges, 2");
                return Err(ranges.wrong_shape("key_ranges", &axes));
            }
        };
        for row in 0..ranges.rows() {
            for (side, bound) in ranges.indices(row).enumerate() {
                let (token, range) = (row / count, row % count);
                ensure!(
                    bound >= 0,
                    "key_ranges[{token}][{range}][{side}] is {bound}, but must be at least 0"
                );
            }
        }
        Ok(Some(count))
    }

    fn check_key_lists(&self, kv_heads: usize) -> Result<Option<KeyLists>> {
        let (tokens, block) = (self.q.shape()[0], self.index_block);
        let Some(lists) = &self.key_indices else {
            ensure!(block == 1, "index_block is {block}, but key_indices is not given");
            return Ok(None);
        };
        lists.check_dtype("key_indices", DType::I32)?;
        match *lists.shape() {
            [held, heads, entries] if held == tokens && (heads == kv_heads || heads == 1) => {
                Ok(Some(KeyLists { entries, index_block: block }))
            }
            _ => {
                let axes = format!("tokens = {tokens}, kv_heads = {kv_heads} or 1, entries");
                Err(lists.wrong_shape("key_indices", &axes))
            }
        }
    }

    fn check_numbers(&self) -> Result<()> {
        let scale = self.scale.unwrap_or(1.0);
        for (name, value) in [
            ("scale", scale),
            ("k_scale", self.k_scale),
            ("v_scale", self.v_scale),
            ("scale * k_scale", scale * self.k_scale),
        ] {
            ensure!(value.is_finite(), "{name} is {value}, but must be finite");
        }
        let softcap = self.softcap.unwrap_or(1.0);
        ensure!(
            softcap.is_normal() && softcap > 0.0,
            "softcap is {softcap:?}, but must be finite and at least {:e}",
            f32::MIN_POSITIVE
        );
        Ok(())
    }

    fn check_sequences(&self, spec: &Spec) -> Result<()> {
        let seqs = self.sequences.len();
        ensure!(seqs <= MAX_SEQS, "seq_lens has {seqs} sequences, but the limit is {MAX_SEQS}");
        let sum = |len: fn(&CaseSequence) -> usize| -> u128 {
            self.sequences.iter().map(|sequence| len(sequence) as u128).sum()
        };
        let (tokens, held) = (sum(|sequence| sequence.query_len), self.q.shape()[0]);
        ensure!(
            tokens == held as u128,
            "query_start_loc ends at {tokens}, but q has {held} tokens"
        );
        for (seq, placed @ Placed { sequence, .. }) in self.placed().enumerate() {
            let len = sequence.seq_len;
            ensure!(len <= MAX_KEYS, "seq_lens[{seq}] is {len}, but the limit is {MAX_KEYS}");
            let first_query = visibility::first_query(sequence);
            for (name, offset) in [("k", sequence.k_offset.into()), ("q", first_query)] {
                ensure!(
                    offset.abs() <= MAX_OFFSET.into(),
                    "{name}_offsets[{seq}] is {offset}, but must be within ±{MAX_OFFSET}"
                );
            }
            match spec.page_size {
                Some(page_size) => self.check_pages(seq, placed, page_size)?,
                None => {
                    ensure!(sequence.pages.is_empty(), "block_table is given, but k is not paged");
                }
            }
        }
        let (keys, held) = (sum(|sequence| sequence.seq_len), self.k.shape()[0]);
        ensure!(
            self.paged.is_some() || keys == held as u128,
            "seq_lens sums to {keys}, but k has {held} keys"
        );
        Ok(())
    }

    fn check_pages(&self, seq: usize, placed: Placed<'_>, page_size: usize) -> Result<()> {
        let (sequence, pages) = (placed.sequence, self.k.shape()[0]);
        let (len, columns) = (sequence.seq_len, sequence.pages.len());
        ensure!(
            len.div_ceil(page_size) <= columns,
            "seq_lens[{seq}] is {len}, but block_table has room for {columns} pages of \
             {page_size} keys"
        );
        for column in self.seen_columns(placed) {
            let page = sequence.pages[column];
            ensure!(
                usize::try_from(page).is_ok_and(|page| page < pages),
                "block_table[{seq}][{column}] is {page}, but the cache has {pages} pages"
            );
        }
        Ok(())
    }

    fn check_optional_tensors(&self, spec: &Spec) -> Result<()> {
        let (tokens, q_heads) = (self.q.shape()[0], spec.q_heads);
        for (name, tensor) in [("sinks", &self.sinks), ("alibi_slopes", &self.alibi_slopes)] {
            let Some(tensor) = tensor else { continue };
            tensor.check_dtype(name, DType::F32)?;
            if tensor.shape() != [q_heads] {
                return Err(tensor.wrong_shape(name, &format!("q_heads = {q_heads}")));
            }
        }
        let longest = self.longest_seq_len();
        for (name, tensor, dtype) in
            [("mask", &self.mask_tensor, DType::Bool), ("bias", &self.bias, DType::F32)]
        {
            let Some(tensor) = tensor else { continue };
            tensor.check_dtype(name, dtype)?;
            if !matches!(tensor.shape(), &[rows, heads, keys]
                if rows == tokens && (heads == q_heads || heads == 1) && keys >= longest)
            {
                let axes =
                    format!("tokens = {tokens}, q_heads = {q_heads} or 1, keys >= {longest}");
                return Err(tensor.wrong_shape(name, &axes));
            }
        }
        check_count("expected_out", &self.expected_out, tokens * q_heads * spec.v_head_dim)?;
        check_count("expected_lse", &self.expected_lse, tokens * q_heads)
    }
}
