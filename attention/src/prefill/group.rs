//! One pass of prefill: where each prompt's tokens lie, and the arrays that an engine needs for it.

use super::{Layout, Prompt};
use crate::{
    Batch, Bucket, Result, Sequence,
    error::ensure,
    limits::{MAX_KEYS, MAX_PAGES, check_range},
};

/// The slot of a padding token, which an append skips.
const NO_SLOT: i64 = -1;

/// Prompts that go through the model together, in tensors of [`shape`](Self::shape).
///
/// A prompt is named by its index in the list that was grouped. Arrays with an entry for each token
/// run through the rows in order, padding included.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    members: Vec<Member>,
    layout: Layout,
    bucket: Bucket,
    cost: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Member {
    index: usize,
    prompt: Prompt,
    first_token: usize,
}

impl Group {
    pub(super) fn new(
        mut prompts: Vec<(usize, Prompt)>,
        layout: Layout,
        bucket: Bucket,
        cost: f64,
    ) -> Self {
        prompts.sort_unstable_by_key(|&(index, _)| index);
        let [_, width] = tensor_shape(&bucket, layout);
        let mut next = 0;
        let place = |(index, prompt): (usize, Prompt)| {
            let first_token = next;
            next += if layout == Layout::Merged { prompt.tokens } else { width };
            Member { index, prompt, first_token }
        };
        Self { members: prompts.into_iter().map(place).collect(), layout, bucket, cost }
    }

    /// The group's prompts, in the order that they are laid out.
    pub fn prompts(&self) -> impl ExactSizeIterator<Item = usize> {
        self.members.iter().map(|member| member.index)
    }

    /// Whether the prompts share a row.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The bucket to [`plan_in`](crate::Attention::plan_in).
    pub fn bucket(&self) -> Bucket {
        self.bucket
    }

    /// The cost of the pass, by the bucket set's [`CostModel`](crate::bucket::CostModel).
    pub fn cost(&self) -> f64 {
        self.cost
    }

    /// The rows, and the tokens in each: the first two axes of Q, of new K and V, and of the output.
    pub fn shape(&self) -> [usize; 2] {
        tensor_shape(&self.bucket, self.layout)
    }

    /// Where each prompt's new tokens start.
    pub fn first_token_indices(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.first_token).collect()
    }

    /// Where each prompt's last token is, whose logits give the next one.
    pub fn last_token_indices(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.first_token + member.prompt.tokens - 1).collect()
    }

    /// Each token's position in its sequence. Padding has 0, which any table of embeddings holds.
    pub fn positions(&self) -> Vec<i64> {
        let mut positions = vec![0; self.shape().iter().product()];
        for Member { prompt, first_token, .. } in &self.members {
            let entries =
                positions[*first_token..].iter_mut().zip(prompt.context..prompt.seq_len());
            entries.for_each(|(entry, position)| *entry = position as i64);
        }
        positions
    }

    /// Each token's slot in the cache, given each prompt's row of the block table.
    ///
    /// Padding has -1, so new K and V go straight to the cache with no padded copy.
    pub fn slot_mapping<'t, P: Copy + Into<i64> + 't>(
        &self,
        page_size: usize,
        block_table: impl Fn(usize) -> &'t [P],
    ) -> Result<Vec<i64>> {
        check_range("page_size", page_size, 1..=MAX_KEYS)?;
        let mut slots = vec![NO_SLOT; self.shape().iter().product()];
        for &Member { index, prompt, first_token } in &self.members {
            let table = block_table(index);
            let (held, needed) = (table.len(), prompt.seq_len().div_ceil(page_size));
            ensure!(
                needed <= held,
                "block_table[{index}] has {held} entries, but prompt {index} needs {needed}"
            );
            for (slot, key) in slots[first_token..].iter_mut().zip(prompt.context..prompt.seq_len())
            {
                let column = key / page_size;
                let page: i64 = table[column].into();
                ensure!(
                    (page as u64) < MAX_PAGES as u64,
                    "block_table[{index}][{column}] is {page}, but a page that takes new keys must \
                     be from 0 to {}",
                    i32::MAX
                );
                *slot = page * page_size as i64 + (key % page_size) as i64;
            }
        }
        Ok(slots)
    }

    /// The batch to plan for a paged cache, given each prompt's row of the block table.
    pub fn paged_batch<'t, P: Copy + Into<i64> + 't>(
        &self,
        block_table: impl Fn(usize) -> &'t [P],
    ) -> Batch {
        let mut batch = Batch::new();
        for member in &self.members {
            let (row, start) = self.place(member);
            let sequence = Sequence::new(member.prompt.tokens, member.prompt.seq_len());
            batch.push_paged(
                sequence.queries_at(row, start),
                block_table(member.index).iter().copied(),
            );
        }
        batch
    }

    /// The batch to plan with no cache, where K and V are laid out like Q.
    pub fn batch(&self) -> Result<Batch> {
        let sequence = |member: &Member| {
            let Member { index, prompt: Prompt { tokens, context }, .. } = *member;
            ensure!(context == 0, "prompt {index} follows {context} cached keys: use paged_batch");
            let (row, start) = self.place(member);
            Ok(Sequence::new(tokens, tokens).queries_at(row, start).keys_at(row, start))
        };
        self.members.iter().map(sequence).collect()
    }

    fn place(&self, member: &Member) -> (usize, usize) {
        let [_, width] = self.shape();
        (member.first_token / width, member.first_token % width)
    }
}

/// The rows and their width, in a bucket that holds at least one token.
pub(super) fn tensor_shape(bucket: &Bucket, layout: Layout) -> [usize; 2] {
    let width = match layout {
        Layout::Merged => bucket.tokens,
        Layout::Padded => bucket.query_len.min(bucket.tokens),
    };
    [bucket.tokens / width, width]
}
