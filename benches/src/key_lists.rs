//! Key lists such as a model's indexer might choose.

use std::ops::Range;

use heedful::KeyLists;

/// Distinct entries in no order, spread at random over `keys`. There may be too few to fill a list.
pub fn choose(size: KeyLists, keys: Range<usize>, seed: u64) -> Vec<usize> {
    let first = keys.start / size.index_block;
    let offered = keys.end.div_ceil(size.index_block) - first;
    let (count, mut rng) = (size.entries.min(offered), fastrand::Rng::with_seed(seed));
    let bound = |index: usize| first + index * offered / count;
    let mut entries = Vec::from_iter((0..count).map(|i| rng.usize(bound(i)..bound(i + 1))));
    rng.shuffle(&mut entries);
    entries
}

/// Adds a whole list to the bytes of `key_indices`, with -1 after its entries.
pub fn encode(size: KeyLists, entries: &[usize], bytes: &mut Vec<u8>) {
    let padded = entries.iter().map(|&entry| entry as i32).chain(std::iter::repeat(-1));
    bytes.extend(padded.take(size.entries).flat_map(i32::to_le_bytes));
}
