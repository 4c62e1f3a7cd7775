//! A step as this device reads it: a list of queries and a flat list of key blocks, both padded.

use std::sync::Arc;

use bytemuck::Pod;
use heedful::{
    Bucket, Device, Spec,
    backend::{CheckedBatch, CheckedSequence},
    hal::{DeviceError, View, ViewMut},
};

use crate::{
    Graph, StaticShape,
    graph::Operator,
    hardware::{Block, Query},
};

type Result<T = ()> = std::result::Result<T, DeviceError>;

/// Keys in a block, when there are no pages to be the blocks.
const UNPAGED_BLOCK_SIZE: usize = 128;

/// The graph that a bucket comes to. Each block is multiplied by `query_len` queries, whether or not
/// its sequence has them.
pub(super) fn graph(spec: &Spec, bucket: &Bucket) -> Result<Graph> {
    let block_size = spec.page_size.unwrap_or(UNPAGED_BLOCK_SIZE);
    // Each sequence may end in a block that is only partly used.
    let (blocks, limit) = (bucket.keys / block_size + bucket.seqs, u32::MAX);
    if blocks > limit as usize {
        let too_many = format!("{bucket} has {blocks} blocks, but the limit is {limit}");
        return Err(DeviceError::Unsupported(too_many));
    }
    Ok(Graph {
        operator: Operator::FlatAttention(*spec),
        grid: [blocks as u32, bucket.query_len as u32, 1],
        table_bytes: vec![bucket.tokens * size_of::<Query>(), blocks * size_of::<Block>()],
        pairs: (blocks as u64 * block_size as u64).saturating_mul(bucket.query_len as u64),
    })
}

/// A compiled graph and its two index tables, which keep their addresses from step to step.
#[derive(Debug)]
pub struct FlatPlan {
    pub(super) program: Arc<Graph>,
    page_size: Option<usize>,
    queries: Vec<u8>,
    blocks: Vec<u8>,
}

impl FlatPlan {
    pub(super) fn new(device: &StaticShape, spec: &Spec, program: Arc<Graph>) -> Result<Self> {
        let [queries, blocks] = [0, 1].map(|table| device.alloc(program.table_bytes[table]));
        Ok(Self { program, page_size: spec.page_size, queries: queries?, blocks: blocks? })
    }

    pub(super) fn fill(&mut self, device: &StaticShape, batch: &CheckedBatch) -> Result {
        let (mut queries, mut blocks) = (Vec::new(), Vec::new());
        for (sequence, group) in batch.sequences.iter().zip(0..) {
            queries.extend((0..sequence.queries.len).map(|i| query(batch, sequence, group, i)));
            blocks.extend(self.blocks_of(batch, sequence, group));
        }
        upload_padded(device, &mut self.queries, queries, Query::PADDING)?;
        upload_padded(device, &mut self.blocks, blocks, Block::PADDING)
    }

    /// The blocks that hold keys which the sequence sees. No other page may be touched.
    fn blocks_of(
        &self,
        batch: &CheckedBatch,
        sequence: &CheckedSequence,
        group: u32,
    ) -> impl Iterator<Item = Block> {
        let (size, visible) = (self.page_size.unwrap_or(UNPAGED_BLOCK_SIZE), &sequence.visible);
        let pages = &batch.pages[sequence.pages.clone()];
        let first_keys = (visible.start / size * size..visible.end).step_by(size);
        first_keys.enumerate().map(move |(index, first_key)| {
            let (page, start) = match self.page_size {
                Some(_) => (pages[index], 0),
                None => (sequence.keys.row as u32, (sequence.keys.start + first_key) as u32),
            };
            let usage = (visible.end - first_key).min(size) as u32;
            Block { group, page, start, first_key: first_key as u32, usage }
        })
    }

    pub(super) fn tables(&self) -> [View<'_>; 2] {
        [View::new(&self.queries), View::new(&self.blocks)]
    }
}

/// The mask ends here: the device sees only a range of keys for each query.
fn query(batch: &CheckedBatch, sequence: &CheckedSequence, group: u32, index: usize) -> Query {
    let keys = sequence.visible_keys(&batch.mask, index);
    let (nearest_key, gap) = sequence.nearest_key(index);
    Query {
        group,
        row: sequence.queries.row as u32,
        token: (sequence.queries.start + index) as u32,
        keys: [keys.start as u32, keys.end as u32],
        nearest_key: nearest_key as u32,
        gap,
    }
}

fn upload_padded<T: Pod>(
    device: &StaticShape,
    table: &mut [u8],
    mut entries: Vec<T>,
    padding: T,
) -> Result {
    let capacity = table.len() / size_of::<T>();
    // Too many entries are kept, so that the write refuses them.
    entries.resize(capacity.max(entries.len()), padding);
    device.write(ViewMut::new(table), bytemuck::cast_slice(&entries))
}
