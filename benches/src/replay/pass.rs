//! Cuts a step into passes through the model: one for its decodes, and one for each group of prompts.

use heedful::{
    Result,
    bucket::BucketSet,
    prefill::{self, Group, Layout, Prompt},
};

use super::schedule::{Chunk, Step, shape};

pub struct Pass<'a> {
    pub group: Group,
    pub is_prefill: bool,
    /// The list that the group's indices refer to.
    pub listed: &'a [Chunk],
}

impl Pass<'_> {
    /// The pass's chunks, each with the index of its first token in the pass's tensors.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = (Chunk, usize)> {
        self.group.prompts().map(|index| self.listed[index]).zip(self.group.first_token_indices())
    }
}

pub fn split<'a>(
    step: &'a Step,
    buckets: &BucketSet,
    layout: Option<Layout>,
) -> Result<Vec<Pass<'a>>> {
    // Decodes are prompts of one token, which go together in whatever bucket is cheapest.
    let has_one_row = step.decodes.len() <= buckets.select(&shape(&step.decodes))?.query_len;
    let decode_layout = if has_one_row { Layout::Merged } else { Layout::Padded };

    let mut passes = Vec::new();
    for (listed, layout, is_prefill) in
        [(&step.decodes, Some(decode_layout), false), (&step.prompts, layout, true)]
    {
        let prompts = Vec::from_iter(listed.iter().map(|c| Prompt::new(c.tokens).after(c.context)));
        let groups = match layout {
            Some(layout) => prefill::group_as(layout, &prompts, buckets)?,
            None => prefill::group(&prompts, buckets)?,
        };
        passes.extend(groups.into_iter().map(|group| Pass { group, is_prefill, listed }));
    }
    Ok(passes)
}
