//! How large the CPU's blocks are: its policy for the planner.
//!
//! Splits are subtrees of one [`tree`](super::tree), so none changes a bit of a result. The policy
//! is therefore free to follow the load: it cuts no more than the threads need. Only the choice of
//! a kernel changes bits, and that depends on a sequence's own rows and keys.

use std::time::Duration;

use super::{launch::useful_threads, leaf::LEAF_KEYS};
use crate::{
    CheckedBatch, CheckedSequence, Phase, Spec, Tile,
    work::{FewRows, Joins, KernelPolicy, Policy},
};

/// The tiles of prefill that are worth timing, the default first: the most rows of a block, and the
/// fewest keys of a split. More rows share each widened key, and fewer stay in a smaller cache.
pub const PREFILL_TILES: [Tile; 6] = [
    Tile::new(512, 144),
    Tile::new(512, 96),
    Tile::new(512, 192),
    Tile::new(256, 144),
    Tile::new(256, 96),
    Tile::new(128, 48),
];

/// The same for decode: the most rows of a block over all its heads, and the keys of a split where
/// the load allows. A longer split writes fewer partial results, and a shorter one spreads the work
/// more evenly.
pub const DECODE_TILES: [Tile; 3] =
    [Tile::new(128, 512), Tile::new(128, 256), Tile::new(128, 1024)];

/// With up to this many rows to a KV head, reading K and V takes about as long as the arithmetic.
/// Decode takes no more, and prefill then takes each leaf for all its heads in turn.
pub const FEW_ROWS: usize = 64;

/// Fewer keys than this stay in the nearer caches, so decode gains nothing by streaming them.
pub const LONG_CONTEXT: usize = 256;

/// This many keys would leave most of prefill's lanes empty, so decode takes any rows that have them.
const FEW_KEYS: usize = 4;

/// The rows that decode multiplies at once as it widens in registers, and the most such passes.
pub const PASS_ROWS: usize = 4;
pub const MAX_PASSES: usize = 2;

/// Blocks to aim at for each thread, so that all finish at nearly the same time.
const BLOCKS_PER_THREAD: usize = 8;

/// A tile's rows are a multiple of this, so that the usual lengths leave no sliver of a tile.
const ROW_STEP: usize = 32;

/// With fewer rows than this in a tile, over a tenth of its time would go on widening keys.
const MIN_ROWS: usize = 64;

/// With this many rows for each key, widening the keys takes next to none of a tile's time.
const ROWS_PER_KEY: usize = 4;

/// A whole number of panels, on any level and on tiles.
const SHORT_TILE_ROWS: usize = 96;

/// A cached prefix is worth a split for each this many keys before tiles are made smaller.
const KEYS_WORTH_A_SPLIT: usize = 512;

/// Widening an element from memory takes about as long as this many multiply-adds.
pub const WORK_PER_ELEMENT_READ: usize = 4;

/// Widening a row's query and writing its result takes about as long as this many keys.
const KEYS_PER_ROW: usize = 16;

/// A split that is longer than any sequence or key list.
const UNSPLIT: usize = 1 << 32;

/// What a schedule must know of the kernel that does prefill.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub panel_rows: usize,
    /// The keys that share a softmax, which no split or shared prefix may part.
    pub softmax_keys: usize,
    /// Decode is the faster with up to this many rows, on any context and on a long one.
    pub most_decode_rows: usize,
    pub most_decode_rows_if_long: usize,
}

impl Shape {
    /// Prefill on vectors, with `depth` values in each lane.
    pub fn of_vectors(panel_rows: usize, depth: usize) -> Self {
        Self {
            panel_rows,
            softmax_keys: LEAF_KEYS,
            most_decode_rows: 16,
            most_decode_rows_if_long: if depth == 1 { 40 } else { 32 },
        }
    }

    /// Whether a sequence with these rows and keys is given to decode.
    pub fn decodes(&self, rows: usize, keys: usize) -> bool {
        match keys {
            ..=FEW_KEYS => true,
            LONG_CONTEXT.. => rows <= self.most_decode_rows_if_long,
            _ => rows <= self.most_decode_rows,
        }
    }
}

/// The rows that a block of decode sets aside for a KV head that has `rows`: equal passes.
pub fn padded_rows(rows: usize) -> usize {
    if rows <= MAX_PASSES * PASS_ROWS {
        rows.next_multiple_of(rows.div_ceil(PASS_ROWS))
    } else {
        rows
    }
}

/// What a batch asks of the two kernels.
#[derive(Default)]
struct Load {
    decode_keys: usize,
    decode_work: usize,
    /// A prompt's rows count once for each split that its prefix is worth.
    prompt_rows: usize,
    fewest_rows: usize,
    /// The sequences among which prefill's blocks are shared out.
    sharers: usize,
}

impl Load {
    fn add_decodes(&mut self, count: usize, keys: usize, work: usize) {
        self.decode_keys += count * keys;
        self.decode_work = self.decode_work.saturating_add(work.saturating_mul(count));
    }
}

/// What a schedule is made for, besides its batch.
#[derive(Debug, Clone, Copy)]
pub struct Blocking {
    pub spec: Spec,
    pub prefill: Tile,
    pub decode: Tile,
    pub shape: Shape,
    pub threads: usize,
    pub wake_time: Duration,
}

impl Blocking {
    /// About how many multiply-adds `rows` take over `keys`, in all KV heads.
    pub fn work(&self, rows: usize, keys: usize) -> usize {
        let Spec { kv_heads, head_dim, v_head_dim, .. } = self.spec;
        (rows + WORK_PER_ELEMENT_READ)
            .saturating_mul((keys + KEYS_PER_ROW) * kv_heads * (head_dim + v_head_dim))
    }

    pub fn threads_for(&self, work: usize) -> usize {
        useful_threads(work, self.wake_time).clamp(1, self.threads)
    }

    /// How many KV heads a block of prefill is best given, so that it can take them leaf by leaf,
    /// while the leaf's pages are still in the TLB.
    pub fn heads_at_once(&self, rows: usize, panel_rows: usize) -> usize {
        let fitting = self.prefill.rows / rows.next_multiple_of(panel_rows);
        if rows <= FEW_ROWS { fitting.max(1) } else { 1 }
    }

    /// The rows of a sequence that share their keys, and how many keys those are.
    pub fn rows_and_keys(&self, sequence: &CheckedSequence) -> (usize, usize) {
        let group_size = self.spec.group_size();
        match self.spec.key_lists {
            Some(lists) => (group_size, lists.entries * lists.index_block),
            None => (sequence.queries.len * group_size, sequence.visible.len()),
        }
    }

    /// The most rows that a tile of `sequence` gains from, whatever the load.
    pub fn most_tile_rows(&self, batch: &CheckedBatch, sequence: usize, phase: Phase) -> usize {
        let sequence = &batch.sequences[sequence];
        let (_, keys) = self.rows_and_keys(sequence);
        if phase == Phase::Decode {
            return if keys <= FEW_KEYS { MAX_PASSES * PASS_ROWS } else { FEW_ROWS };
        }
        // A tile looks at each of its leaves for all its rows, which is wasted unless they share it.
        if are_scattered(batch, sequence) {
            return self.spec.group_size();
        }
        // On few keys the time goes on Q and the output, and a short tile takes those of all heads
        // while their pages are in the TLB.
        (ROWS_PER_KEY * keys).next_multiple_of(SHORT_TILE_ROWS).max(SHORT_TILE_ROWS)
    }

    fn load(&self, batch: &CheckedBatch) -> Load {
        let mut load = Load { fewest_rows: self.prefill.rows, ..Load::default() };
        let sequences = batch.sequences.iter().filter(|sequence| sequence.queries.len > 0);
        let sequences = sequences.map(|each| (each.queries.len, self.rows_and_keys(each)));
        if self.spec.key_lists.is_some() {
            // Each token decodes over a list of its own.
            for (tokens, (rows, keys)) in sequences {
                load.add_decodes(tokens, keys, self.work(rows, keys));
            }
            return Load { sharers: batch.sequences.len(), ..load };
        }
        for (tokens, (rows, keys)) in sequences {
            if self.shape.decodes(rows, keys) {
                load.add_decodes(1, keys, self.work(rows, keys));
            } else {
                (load.sharers, load.fewest_rows) = (load.sharers + 1, load.fewest_rows.min(rows));
                load.prompt_rows +=
                    rows * (keys.saturating_sub(tokens) / KEYS_WORTH_A_SPLIT).max(1);
            }
        }
        load
    }

    pub fn policy(&self, batch: &CheckedBatch) -> Policy {
        let (spec, shape) = (&self.spec, self.shape);
        let Load { decode_keys, decode_work, prompt_rows, fewest_rows, sharers } = self.load(batch);
        let blocks = self.blocks_wanted();
        let rows = match prompt_rows.saturating_mul(spec.kv_heads).div_ceil(blocks) {
            0 => self.prefill.rows,
            rows => rows.clamp(MIN_ROWS, self.prefill.rows).next_multiple_of(ROW_STEP),
        };
        // Where a block takes several heads at once, keys are split rather than heads parted.
        let heads_at_once = self.heads_at_once(fewest_rows, shape.panel_rows).min(spec.kv_heads);
        let prefill = KernelPolicy {
            rows,
            shared_rows: self.prefill.rows,
            split_keys: self.prefill.keys.next_power_of_two().max(shape.softmax_keys)..=UNSPLIT,
            keys_per_row: 0,
            items_wanted: blocks.div_ceil(sharers.max(1)),
            few_rows: Some(FewRows::TakeHeads { at_most: FEW_ROWS, heads_at_once }),
            joins_within_item: false,
        };
        let decode = KernelPolicy {
            rows: FEW_ROWS,
            split_keys: LEAF_KEYS..=self.decode_split(decode_keys, decode_work),
            items_wanted: 1,
            few_rows: Some(FewRows::Decode {
                at_most: shape.most_decode_rows_if_long,
                from_keys: LONG_CONTEXT,
                few_keys: FEW_KEYS,
            }),
            ..prefill
        };
        let joins = Joins::AsTree { leaf_keys: shape.softmax_keys };
        Policy { prefill, decode, most_decode_rows: shape.most_decode_rows, joins }
    }

    /// Enough blocks for all threads to finish at nearly the same time. Among many threads the
    /// longest go first, and each thread then needs fewer.
    fn blocks_wanted(&self) -> usize {
        match self.threads {
            1 => 1,
            threads => (threads * BLOCKS_PER_THREAD).min((threads * BLOCKS_PER_THREAD / 2).max(64)),
        }
    }

    /// The longest split for decodes that have `keys` and `work` in all.
    fn decode_split(&self, keys: usize, work: usize) -> usize {
        let threads = self.threads_for(work);
        if threads == 1 {
            return UNSPLIT;
        }
        // Parting the heads makes blocks too, and leaves no partial results to join. Where threads
        // outnumber heads there are some anyway, and whole tokens stream faster than their parts.
        let (share, heads) = (keys / threads, self.spec.kv_heads);
        let parted = if threads <= heads { heads } else { heads.min(2 * self.spec.group_size()) };
        let longest = (share / 2).max(share * parted / BLOCKS_PER_THREAD * 2);
        let keys = self.decode.keys.clamp(share / (2 * BLOCKS_PER_THREAD), longest);
        1 << keys.max(LEAF_KEYS).ilog2()
    }
}

/// Whether most of a sequence's key ranges lie in leaves that the token before sees nothing of.
fn are_scattered(batch: &CheckedBatch, sequence: &CheckedSequence) -> bool {
    if batch.key_range_starts.is_empty() {
        return false;
    }
    let (mut all, mut new) = (0, 0);
    for query in 1..sequence.queries.len {
        let mut before = batch.ranges_of(sequence, query - 1).peekable();
        for keys in batch.ranges_of(sequence, query) {
            while before.next_if(|earlier| earlier.end + LEAF_KEYS <= keys.start).is_some() {}
            let is_new = before.peek().is_none_or(|near| keys.end + LEAF_KEYS <= near.start);
            let leaves = keys.len().div_ceil(LEAF_KEYS);
            (all, new) = (all + leaves, new + if is_new { leaves } else { 0 });
        }
    }
    2 * new > all
}
