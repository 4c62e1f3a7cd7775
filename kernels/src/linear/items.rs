//! A step as the table that a GPU's kernels read: a count, an item for each tile, then the saves.

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, reserve};

use super::{CheckedStateBatch, CheckedStateSequence, Save};

/// The tokens of a convolution's tile. Each tile reads a state's worth of tokens again.
pub const CONV_TILE: usize = 32;

/// The tile of an operator whose tokens must be taken in order.
pub const WHOLE_SEQUENCE: usize = i32::MAX as usize;

/// A sequence, and the first token of one of its tiles. Its `first_save` counts from the table's
/// start.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Item {
    sequence: CheckedStateSequence,
    start: u32,
    unused: u32,
}

/// A sequence with no tokens has a tile too, which copies its state.
pub fn tiles(tokens: usize, tile: usize) -> usize {
    tokens.div_ceil(tile).max(1)
}

/// The size of a table.
pub fn table_bytes(items: usize, saves: usize) -> usize {
    (1 + items) * size_of::<Item>() + saves * size_of::<Save>()
}

/// Replaces `table` with that of `batch`.
pub fn fill_table(
    table: &mut Vec<u8>,
    batch: &CheckedStateBatch,
    tile: usize,
) -> Result<(), DeviceError> {
    let tiles_of = |sequence: &CheckedStateSequence| tiles(sequence.tokens as usize, tile);
    let items: usize = batch.sequences.iter().map(tiles_of).sum();
    table.clear();
    reserve(table, table_bytes(items, batch.saves.len()))?;
    table.extend((items as u32).to_le_bytes());
    table.resize(size_of::<Item>(), 0);
    let saves_at = (table_bytes(items, 0) / size_of::<Save>()) as u32;
    for &given in &batch.sequences {
        let sequence = CheckedStateSequence { first_save: saves_at + given.first_save, ..given };
        for index in 0..tiles_of(&sequence) {
            let item = Item { sequence, start: (index * tile) as u32, unused: 0 };
            table.extend_from_slice(bytemuck::bytes_of(&item));
        }
    }
    table.extend_from_slice(bytemuck::cast_slice(&batch.saves));
    Ok(())
}
