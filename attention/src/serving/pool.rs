//! The pages and the plans that the layers of one kind share.

use std::ops::Range;

use heedful_hal::reserve;

use crate::{
    AppendPlan, Attention, Backend, Batch, KeyRanges, PageAllocator, Plan, Result, Runtime,
    Sequence,
    bucket::BucketSet,
    limits::page_size,
    model::{Kind, Layer},
    prefill::Group,
};

/// How a step's tokens lie, and what they see besides the mask.
#[derive(Clone, Copy)]
pub(super) enum Shape<'a> {
    Packed,
    Spans(&'a [Vec<Range<usize>>]),
    /// With the sequence of each prompt.
    Grouped(&'a Group, &'a dyn Fn(usize) -> u64),
}

pub(super) struct Pool<D: Backend> {
    pub pages: PageAllocator,
    kind: Kind,
    image_spans: bool,
    has_buckets: bool,
    attention: Attention<D>,
    /// The step's is the last. A set of buckets keeps one for each, and otherwise there is one.
    plans: Vec<(AppendPlan<D>, Plan<D>)>,
}

impl<D: Backend> Pool<D> {
    pub fn new(
        runtime: &Runtime<D>,
        layer: &Layer,
        pages: usize,
        buckets: Option<&BucketSet>,
    ) -> Result<Self> {
        layer.mask.check()?;
        let attention = Attention::new(runtime, layer.spec)?;
        Ok(Self {
            attention: buckets.into_iter().try_fold(attention, Attention::with_buckets)?,
            pages: PageAllocator::new(pages, page_size(&layer.spec)?)?,
            kind: layer.kind(),
            image_spans: layer.image_spans,
            has_buckets: buckets.is_some(),
            plans: Vec::new(),
        })
    }

    pub fn serves(&self, layer: &Layer) -> bool {
        (self.kind, self.image_spans) == (layer.kind(), layer.image_spans)
    }

    pub fn free_hidden(&mut self, sequence: u64) {
        self.pages.free_hidden(sequence, self.kind.mask);
    }

    /// Refuses a step for which there are no pages, even without those that the mask hides.
    pub fn make_room(&mut self, sequences: &[(u64, usize)]) -> Result<()> {
        self.pages.check_room(sequences).or_else(|_| {
            self.pages.free_all_hidden(self.kind.mask);
            self.pages.check_room(sequences)
        })
    }

    /// Takes the pages that [`make_room`](Self::make_room) found, and gives the tokens' slots.
    pub fn take_pages(&mut self, sequences: &[(u64, usize)]) -> Result<Vec<i64>> {
        sequences.iter().for_each(|&(sequence, _)| self.free_hidden(sequence));
        let mut slots = Vec::new();
        reserve(&mut slots, sequences.iter().map(|&(_, tokens)| tokens).sum())?;
        for &(sequence, tokens) in sequences {
            slots.extend(self.pages.append(sequence, tokens)?);
        }
        Ok(slots)
    }

    pub fn plan(
        &mut self,
        sequences: &[(u64, usize)],
        mut slots: Vec<i64>,
        shape: Shape<'_>,
    ) -> Result<()> {
        let (Kind { mut spec, mask, .. }, pages) = (self.kind, &self.pages);
        let (mut batch, bucket);
        if let Shape::Grouped(group, sequence_of) = shape {
            let table = |prompt| pages.block_table(sequence_of(prompt));
            slots = group.slot_mapping(page_size(&spec)?, table)?;
            (batch, bucket) = (group.paged_batch(table), group.bucket());
        } else {
            batch = Batch::new();
            for &(sequence, tokens) in sequences {
                let table = pages.block_table(sequence).iter().copied();
                batch.push_paged(Sequence::new(tokens, pages.seq_len(sequence)), table);
            }
            bucket = self.attention.bucket_for(&batch.shape())?;
        }
        if let (Shape::Spans(spans), true) = (shape, self.image_spans) {
            batch.set_key_ranges(KeyRanges::from_spans(&batch, spans)?);
            spec = spec.with_key_ranges(1);
        }

        let suits = |(_, plan): &(_, Plan<D>)| plan.bucket() == bucket && plan.is_for(spec, mask);
        match self.plans.iter().position(suits) {
            Some(index) => {
                self.plans[index..].rotate_left(1);
                self.plans().1.refill(&batch)?;
            }
            None => {
                self.plans.retain(|_| self.has_buckets);
                let attention = Attention::new(self.attention.runtime(), spec)?;
                let plan = attention.plan_in(bucket, &batch, mask)?;
                self.plans.push((self.attention.plan_append(&vec![-1; bucket.tokens])?, plan));
            }
        }
        self.plans().0.refill(&slots)
    }

    /// The plans of the step.
    pub fn plans(&mut self) -> &mut (AppendPlan<D>, Plan<D>) {
        self.plans.last_mut().expect("a step is planned before it begins")
    }
}
