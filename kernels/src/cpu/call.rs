//! The arguments of attention, as the host packs them for a launch and as a block unpacks them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{View, cpu::Block};

use super::{
    element::widening_factor,
    rows::{RowLayout, Rows},
    schedule::{Job, Work},
};
use crate::{AttendArgs, DType, Mask, Operand, Spec, Tile};

/// Stands for a mask's rule that is not set.
const UNSET: usize = usize::MAX;

/// The parameter block of the prefill, decode and reduce programs.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    pub q: RowLayout,
    pub k: RowLayout,
    pub v: RowLayout,
    pub out: RowLayout,
    pub lse: RowLayout,
    pub mask: RowLayout,
    pub bias: RowLayout,
    pub kv_heads: usize,
    pub group_size: usize,
    pub head_dim: usize,
    pub v_head_dim: usize,
    /// Zero without a cache.
    page_size: usize,
    tile: [usize; 2],
    /// The left window, the right window and the chunk.
    rules: [usize; 3],
    /// These two include the widening factors of K and of V.
    pub q_scale: f32,
    pub out_scale: f32,
    /// Zero if there is none.
    pub softcap: f32,
    padding: u32,
}

impl Params {
    pub fn new(spec: &Spec, mask: &Mask, args: &AttendArgs<'_, [u8]>) -> Self {
        fn optional<V>(operand: &Option<Operand<V>>, dtype: DType) -> RowLayout {
            operand.as_ref().map(|operand| RowLayout::of(operand, dtype)).unwrap_or_default()
        }
        let window_right = if mask.causal { Some(0) } else { mask.window_right };
        Self {
            q: RowLayout::of(&args.q, spec.dtype),
            k: RowLayout::of(&args.k, spec.k_dtype),
            v: RowLayout::of(&args.v, spec.v_dtype),
            out: RowLayout::of(&args.out, spec.dtype),
            lse: optional(&args.lse, DType::F32),
            mask: optional(&args.mask, DType::Bool),
            bias: optional(&args.bias, DType::F32),
            kv_heads: spec.kv_heads,
            group_size: spec.group_size(),
            head_dim: spec.head_dim,
            v_head_dim: spec.v_head_dim,
            page_size: spec.page_size.unwrap_or(0),
            tile: [0; 2],
            // A rule as wide as `UNSET` must still cut at position 0, if it is a chunk.
            rules: [mask.window_left, window_right, mask.chunk]
                .map(|rule| rule.map_or(UNSET, |size| size.min(UNSET - 1))),
            q_scale: args.scale * widening_factor(spec.k_dtype),
            out_scale: args.v_scale * widening_factor(spec.v_dtype),
            softcap: args.softcap.unwrap_or(0.0),
            padding: 0,
        }
    }

    pub fn with_tile(self, tile: Tile) -> Self {
        Self { tile: [tile.rows, tile.keys], ..self }
    }

    pub fn tile(&self) -> Tile {
        Tile::new(self.tile[0], self.tile[1])
    }
}

/// The views that [`Call::unpack`] expects. An input that is absent is empty.
pub fn pack_inputs<'a>(
    jobs: &'a [Job],
    pages: &'a [u32],
    [q, k, v]: [View<'a>; 3],
    optional: [Option<View<'a>>; 4],
) -> [View<'a>; 9] {
    let [sinks, slopes, mask, bias] = optional.map(|view| view.unwrap_or(View::new(&[][..])));
    let (jobs, pages) = (bytemuck::cast_slice(jobs), bytemuck::cast_slice(pages));
    [View::new(jobs), View::new(pages), q, k, v, sinks, slopes, mask, bias]
}

/// All that one block reads.
pub struct Call<'a> {
    pub params: Params,
    pub work: Work,
    pub q: Rows<'a>,
    pub k: Rows<'a>,
    pub v: Rows<'a>,
    pub sinks: Option<&'a [u8]>,
    pub alibi_slopes: Option<&'a [u8]>,
    pub mask: Option<Rows<'a>>,
    pub bias: Option<Rows<'a>>,
    rules: Mask,
    /// The sequence's pages, from the one that holds its first visible key.
    pages: &'a [u32],
}

/// One query row: a token of the sequence, and a head.
#[derive(Debug, Clone, Copy, Default)]
pub struct Query {
    pub kv_head: usize,
    /// The row's index among those of its KV head.
    pub row: usize,
    pub token: usize,
    pub head: usize,
    /// Its place in Q, the outputs, the mask and the bias.
    pub index: [usize; 3],
}

impl<'a> Call<'a> {
    pub fn unpack(block: &Block<'a>) -> Self {
        let params: Params = bytemuck::pod_read_unaligned(block.params);
        let [jobs, pages, q, k, v, sinks, slopes, mask, bias] =
            std::array::from_fn(|i| block.inputs[i].bytes());
        let work = Job::find(bytemuck::cast_slice(jobs), block.index[0] as usize, params.kv_heads);
        let present = |bytes: &'a [u8]| Some(bytes).filter(|bytes| !bytes.is_empty());
        let mut rules = Mask::full();
        [rules.window_left, rules.window_right, rules.chunk] =
            params.rules.map(|size| Some(size).filter(|&size| size != UNSET));
        Self {
            q: Rows { bytes: q, layout: params.q },
            k: Rows { bytes: k, layout: params.k },
            v: Rows { bytes: v, layout: params.v },
            sinks: present(sinks),
            alibi_slopes: present(slopes),
            mask: present(mask).map(|bytes| Rows { bytes, layout: params.mask }),
            bias: present(bias).map(|bytes| Rows { bytes, layout: params.bias }),
            rules,
            pages: &bytemuck::cast_slice(pages)[work.sequence.pages.start..],
            params,
            work,
        }
    }

    /// The queries in `rows` of one KV head.
    #[inline(always)]
    pub fn queries(
        &self,
        kv_head: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Query> + use<> {
        let (span, group_size) = (self.work.sequence.queries, self.params.group_size);
        let (mut token, mut member) = (rows.start / group_size, rows.start % group_size);
        rows.map(move |row| {
            if member == group_size {
                (token, member) = (token + 1, 0);
            }
            let head = kv_head * group_size + member;
            member += 1;
            Query { kv_head, row, token, head, index: [span.row, span.start + token, head] }
        })
    }

    /// The keys of this block's split that a token sees by position.
    #[inline(always)]
    pub fn visible_keys(&self, token: usize) -> Range<usize> {
        overlap(&self.work.sequence.visible_keys(&self.rules, token), &self.work.keys)
    }

    /// Fills `offsets` with where head 0 of each key, from `first_key` on, lies in K or in V.
    #[inline(always)]
    pub fn locate(&self, layout: &RowLayout, first_key: usize, mut offsets: &mut [usize]) {
        let fill = |run: &mut [usize], outer, first_token| {
            for (token, offset) in (first_token..).zip(run) {
                *offset = layout.offset([outer, token, 0]);
            }
        };
        let (sequence, page_size) = (&self.work.sequence, self.params.page_size);
        if page_size == 0 {
            return fill(offsets, sequence.keys.row, sequence.keys.start + first_key);
        }
        let mut page = first_key / page_size - sequence.visible.start / page_size;
        let mut slot = first_key % page_size;
        while !offsets.is_empty() {
            let (run, rest) = offsets.split_at_mut(offsets.len().min(page_size - slot));
            fill(run, self.pages[page] as usize, slot);
            (offsets, page, slot) = (rest, page + 1, 0);
        }
    }
}

/// The part of `range` that lies in `bounds`. If there is none, it is empty but still in bounds.
#[inline(always)]
pub fn overlap(range: &Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    let clamp = |index: usize| index.max(bounds.start).min(bounds.end);
    clamp(range.start)..clamp(range.end)
}
