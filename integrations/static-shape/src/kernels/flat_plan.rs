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

/// The static sizes that a bucket comes to.
#[derive(Debug, Clone, Copy)]
pub(super) struct FlatShape {
    page_size: Option<usize>,
    queries: usize,
    /// Each block is multiplied by this many queries, whether or not its sequence has them.
    queries_per_block: u32,
    blocks: u32,
}

impl FlatShape {
    pub fn new(spec: &Spec, bucket: &Bucket) -> Result<Self> {
        // Each sequence may end in a block that is only partly used.
        let blocks = bucket.keys / spec.page_size.unwrap_or(UNPAGED_BLOCK_SIZE) + bucket.seqs;
        let too_many = |_| {
            let limit = u32::MAX;
            DeviceError::Unsupported(format!(
                "{bucket} has {blocks} blocks, but the limit is {limit}"
            ))
        };
        Ok(Self {
            page_size: spec.page_size,
            queries: bucket.tokens,
            queries_per_block: bucket.query_len as u32,
            blocks: blocks.try_into().map_err(too_many)?,
        })
    }

    pub fn graph(&self, spec: Spec) -> Graph {
        let keys = u64::from(self.blocks) * self.block_size() as u64;
        Graph {
            operator: Operator::FlatAttention(spec),
            grid: self.grid(),
            table_bytes: self.table_bytes().into(),
            pairs: keys.saturating_mul(self.queries_per_block.into()),
        }
    }

    fn block_size(&self) -> usize {
        self.page_size.unwrap_or(UNPAGED_BLOCK_SIZE)
    }

    fn grid(&self) -> [u32; 3] {
        [self.blocks, self.queries_per_block, 1]
    }

    fn table_bytes(&self) -> [usize; 2] {
        [self.queries * size_of::<Query>(), self.blocks as usize * size_of::<Block>()]
    }
}

/// A compiled graph and its two index tables, which keep their addresses from step to step.
#[derive(Debug)]
pub struct FlatPlan {
    shape: FlatShape,
    program: Arc<Graph>,
    queries: Vec<u8>,
    blocks: Vec<u8>,
}

impl FlatPlan {
    pub(super) fn new(device: &StaticShape, shape: FlatShape, program: Arc<Graph>) -> Result<Self> {
        let [queries, blocks] = shape.table_bytes().map(|bytes| device.alloc(bytes));
        Ok(Self { shape, program, queries: queries?, blocks: blocks? })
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
        let (size, visible) = (self.shape.block_size(), &sequence.visible);
        let pages = &batch.pages[sequence.pages.clone()];
        let first_keys = (visible.start / size * size..visible.end).step_by(size);
        first_keys.enumerate().map(move |(index, first_key)| {
            let (page, start) = match self.shape.page_size {
                Some(_) => (pages[index], 0),
                None => (sequence.keys.row as u32, (sequence.keys.start + first_key) as u32),
            };
            let usage = (visible.end - first_key).min(size) as u32;
            Block { group, page, start, first_key: first_key as u32, usage }
        })
    }

    pub(super) fn program(&self) -> &Graph {
        &self.program
    }

    pub(super) fn grid(&self) -> [u32; 3] {
        self.shape.grid()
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
