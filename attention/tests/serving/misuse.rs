//! The parts of a paged cache refuse the mistakes that they can see.

use heedful::{
    Attention, Batch, Cpu, DType, KvCache, KvLayout, Mask, PageAllocator, Result, Runtime,
    Sequence, Spec, Tensor, TensorMut,
};

use crate::assert_refused;

struct Parts {
    attention: Attention<Cpu>,
    cache: KvCache<Cpu>,
    pages: PageAllocator,
}

impl Parts {
    /// Sequence 0 has six keys.
    fn new(allocators_page_size: usize) -> Result<Self> {
        let attention = Attention::new(&Runtime::cpu()?, Spec::new(1, 1, 1, DType::F32).paged(4))?;
        let cache = KvCache::new(&attention, 16, KvLayout::TokenMajor)?;
        let pages = PageAllocator::new(16, allocators_page_size)?;
        let mut parts = Self { attention, cache, pages };
        parts.append(0, 6).map(|()| parts)
    }

    fn append(&mut self, sequence: u64, tokens: usize) -> Result<()> {
        let slots = Vec::from_iter(self.pages.append(sequence, tokens)?);
        self.write(&slots)
    }

    fn write(&mut self, slots: &[i64]) -> Result<()> {
        let new = Tensor::from_slice(&[1.0; 8][..slots.len()], &[slots.len(), 1, 1])?;
        self.cache.append(&self.attention.plan_append(slots)?, new, new)
    }

    fn copy(&mut self) -> Result<()> {
        self.cache.copy_pages(self.attention.runtime().device(), &self.pages.take_copies())
    }

    fn decode(&self, sequence: u64, seq_len: usize) -> Result<()> {
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(1, seq_len), self.pages.block_table(sequence).to_vec());
        let inputs = self.cache.inputs(Tensor::from_slice(&[0.0], &[1, 1, 1])?)?;
        let mut plan = self.attention.plan(&batch, Mask::causal())?;
        plan.run(inputs, TensorMut::from_slice(&mut [0.0], &[1, 1, 1])?)
    }
}

#[test]
fn an_allocator_with_another_page_size_is_refused() -> Result<()> {
    let mut parts = Parts::new(2)?;
    parts.append(1, 3)?;
    assert_refused(parts.decode(1, 3), "page_size, 4");
    Ok(())
}

#[test]
fn a_seq_len_without_the_new_token_is_refused() -> Result<()> {
    let mut parts = Parts::new(4)?;
    parts.append(0, 1)?;
    assert_refused(parts.decode(0, 6), "must include the new tokens");
    parts.decode(0, 7)
}

#[test]
fn a_copy_that_is_left_out_or_late_is_refused() -> Result<()> {
    let mut parts = Parts::new(4)?;
    parts.pages.fork(0, 1)?;
    parts.append(1, 1)?;
    assert_refused(parts.decode(1, 7), "nothing has been appended");
    assert_refused(parts.append(1, 1), "take_copies");
    parts.copy()?;
    assert_refused(parts.decode(1, 7), "nothing has been appended");
    Ok(())
}

#[test]
fn a_fork_in_its_parents_step_is_refused() -> Result<()> {
    let mut parts = Parts::new(4)?;
    let mut slots = Vec::from_iter(parts.pages.append(0, 1)?);
    parts.pages.fork(0, 1)?;
    slots.extend(parts.pages.append(1, 1)?);
    parts.copy()?;
    parts.write(&slots)?;
    assert_refused(parts.decode(1, 8), "nothing has been appended");
    Ok(())
}

#[test]
fn truncating_into_a_window_that_was_freed_is_refused() -> Result<()> {
    let mut pages = Parts::new(4)?.pages;
    pages.free_hidden(0, Mask::sliding_window(3));
    assert_refused(pages.truncate(0, 5), "would see");
    assert_eq!(pages.seq_len(0), 6);
    Ok(())
}

#[test]
fn new_scales_after_an_append_are_refused() -> Result<()> {
    assert_refused(Parts::new(4)?.cache.with_scales(2.0, 2.0), "call it first");
    Ok(())
}
