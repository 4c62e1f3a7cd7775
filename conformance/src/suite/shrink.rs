//! Makes a failing recipe as small as it can be while it still fails.
//!
//! This is not left to proptest, whose trees would keep the spec that a run of cases shares, and
//! cannot tell a cheap step from one that compiles new programs.

use heedful::{DType, KvFormat, KvLayout, Spec};

use super::real_sizes;
use crate::{CaseSequence, Recipe, Staging, Values, descend::descend, strategies::SWITCHES};

/// Tries that reuse the failing case's programs, and tries that may compile new ones.
const MAX_BATCH_TRIES: usize = 300;
const MAX_SPEC_TRIES: usize = 40;

/// A fault that needs more sequences than this is about their number, not about any one of them.
const MAX_EDITED_SEQS: usize = 8;

/// A try on a case of a real model's size counts as one more for each so many elements of K and V,
/// and for each so many keys.
const ELEMENTS_PER_TRY: usize = 1 << 19;
const KEYS_PER_TRY: usize = 1 << 12;

type Edits = Vec<Box<dyn Fn(&mut Recipe)>>;

pub(super) fn smallest(mut recipe: Recipe, mut fails: impl FnMut(&Recipe) -> bool) -> Recipe {
    descend(&mut recipe, batch_edits, (MAX_BATCH_TRIES, cost), &mut fails);
    descend(&mut recipe, |_| spec_edits(), (MAX_SPEC_TRIES, cost), &mut fails);
    descend(&mut recipe, batch_edits, (MAX_BATCH_TRIES, cost), &mut fails);
    let mut fitted = recipe.clone();
    if fitted.staging.remove(&Staging::RoomyBucket) && fails(&fitted) { fitted } else { recipe }
}

fn cost(recipe: &Recipe) -> usize {
    let keys: usize = recipe.sequences.iter().map(|sequence| sequence.seq_len).sum();
    1 + real_sizes::kv_elements(recipe) / ELEMENTS_PER_TRY + keys / KEYS_PER_TRY
}

fn batch_edits(recipe: &Recipe) -> Edits {
    let of_recipe: [fn(&mut Recipe); 12] = [
        |r| r.check = None,
        |r| (r.values, r.check) = (Values::Random, r.check.filter(|_| r.values != Values::Probe)),
        |r| r.shares_pages = false,
        |r| r.first_page = 0,
        |r| r.first_page /= 2,
        |r| r.hides_tiles = false,
        |r| r.broadcasts_scales = false,
        |r| r.kv_layout = KvLayout::TokenMajor,
        |r| r.mask.chunk = None,
        |r| r.mask.window_right = None,
        |r| r.mask.window_left = None,
        |r| r.mask.causal = false,
    ];
    let of_mask: [fn(&mut Recipe); 3] = [
        |r| r.mask.chunk = r.mask.chunk.map(|positions| positions.div_ceil(2)),
        |r| r.mask.window_right = r.mask.window_right.map(|keys| keys / 2),
        |r| r.mask.window_left = r.mask.window_left.map(|keys| keys / 2),
    ];
    let of_sequence: [fn(&mut CaseSequence); 9] = [
        |s| s.q_offset = None,
        |s| (s.q_offset, s.k_offset) = (s.q_offset.map(|position| position - s.k_offset), 0),
        |s| s.query_len = s.query_len.div_ceil(2),
        |s| s.seq_len = s.seq_len.div_ceil(2),
        |s| s.seq_len -= s.seq_len / 8,
        |s| s.seq_len -= s.seq_len / 128,
        |s| s.query_len -= s.query_len / 32,
        |s| s.query_len = s.query_len.saturating_sub(1),
        |s| s.seq_len = s.seq_len.saturating_sub(1),
    ];

    let (mut edits, seqs): (Edits, _) = (Vec::new(), recipe.sequences.len());
    edits.push(Box::new(|r| r.sequences.truncate(r.sequences.len().div_ceil(2))));
    edits.push(Box::new(|r| r.sequences.truncate(r.sequences.len() - r.sequences.len() / 8)));
    for seq in (0..seqs.min(MAX_EDITED_SEQS)).rev() {
        edits.push(Box::new(move |r| {
            if seq < r.sequences.len() {
                r.sequences.remove(seq);
            }
        }));
    }
    edits.extend(of_recipe.map(|edit| Box::new(edit) as _));
    for &staging in recipe.staging.iter().filter(|&&staging| staging != Staging::RoomyBucket) {
        edits.push(Box::new(move |r| r.staging.retain(|&kept| kept != staging)));
    }
    edits.extend(of_mask.map(|edit| Box::new(edit) as _));
    for edit in of_sequence {
        for seq in 0..seqs.min(MAX_EDITED_SEQS) {
            edits.push(Box::new(move |r| r.sequences.get_mut(seq).into_iter().for_each(edit)));
        }
    }
    edits
}

fn spec_edits() -> Edits {
    let edits: [fn(&mut Spec); 12] = [
        |s| s.key_ranges = None,
        |s| s.key_lists = None,
        |s| (s.k_format, s.k_dtype) = (KvFormat::Elements, s.dtype),
        |s| (s.v_format, s.v_dtype) = (KvFormat::Elements, s.dtype),
        |s| s.page_size = None,
        |s| {
            let was = s.dtype;
            let dtypes = [&mut s.dtype, &mut s.k_dtype, &mut s.v_dtype].into_iter();
            dtypes.filter(|dtype| **dtype == was).for_each(|dtype| *dtype = DType::F32);
        },
        |s| s.q_heads = s.kv_heads,
        |s| (s.q_heads, s.kv_heads) = (s.group_size(), 1),
        |s| s.v_head_dim = s.head_dim,
        |s| (s.head_dim, s.v_head_dim) = (s.head_dim.div_ceil(4), s.v_head_dim.div_ceil(4)),
        |s| s.key_ranges = s.key_ranges.map(|count| count.div_ceil(2)),
        |s| s.key_lists.iter_mut().for_each(|lists| lists.entries = lists.entries.div_ceil(2)),
    ];
    let switches = SWITCHES.map(|(.., switch)| {
        Box::new(move |r: &mut Recipe| *switch(&mut r.spec) = false) as Box<dyn Fn(&mut Recipe)>
    });
    let edits = edits.map(|edit| Box::new(move |r: &mut Recipe| edit(&mut r.spec)) as _);
    switches.into_iter().chain(edits).collect()
}
