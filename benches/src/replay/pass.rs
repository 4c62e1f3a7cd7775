//! Cuts a step into passes through the model: one for its decodes, and one for each group of prompts.

use heedful::{
    Result,
    bucket::BucketSet,
    prefill::{self, Group, Layout, Prompt},
};

use super::schedule::{Chunk, Scheduled, shape};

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

    /// A token at random: its chunk, and its index in that and in the pass's tensors.
    pub fn sample(&self, rng: &mut fastrand::Rng) -> (Chunk, usize, usize) {
        let (chunk, first) = rng.choice(self.chunks()).expect("a pass has a chunk");
        let token = rng.usize(..chunk.tokens);
        (chunk, token, first + token)
    }
}

pub fn split<'a>(
    step: &'a Scheduled,
    buckets: &BucketSet,
    layout: Option<Layout>,
) -> Result<Vec<Pass<'a>>> {
    // Decodes are prompts of one token, which go together in whatever bucket is cheapest.
    let cheapest = buckets.select(&shape(&step.decodes));
    let has_one_row = cheapest.is_ok_and(|bucket| step.decodes.len() <= bucket.query_len);
    let decode_layout = if has_one_row { Layout::Merged } else { Layout::Padded };

    let mut passes = Vec::new();
    for (listed, layout, is_prefill) in
        [(&step.decodes, Some(decode_layout), false), (&step.prompts, layout, true)]
    {
        let groups = group(listed, buckets, layout)?;
        passes.extend(groups.into_iter().map(|group| Pass { group, is_prefill, listed }));
    }
    Ok(passes)
}

/// With no `layout`, each group gets the cheaper.
pub fn group(chunks: &[Chunk], buckets: &BucketSet, layout: Option<Layout>) -> Result<Vec<Group>> {
    let prompts = Vec::from_iter(chunks.iter().map(|it| Prompt::new(it.tokens).after(it.context)));
    match layout {
        _ if chunks.is_empty() => Ok(Vec::new()),
        Some(layout) => prefill::group_as(layout, &prompts, buckets),
        None => prefill::group(&prompts, buckets),
    }
}
