//! Shared pages against a plain model, in which each sequence is a list of its own.

use std::collections::{BTreeMap, BTreeSet};

use heedful::{hal::ViewMut, *};
use proptest::{collection::vec, prelude::*};

use crate::{assert_refused, attention, scalars, seeded};

const PAGES: usize = 12;

/// What happens between steps.
#[derive(Debug, Clone)]
enum Change {
    Fork { parent: u64, child: u64 },
    Truncate { sequence: u64, dropped: usize },
    Slide { sequence: u64, window: usize },
    Free(u64),
}

fn change() -> impl Strategy<Value = Change> {
    let id = || 0u64..4;
    prop_oneof![
        4 => (id(), id()).prop_map(|(parent, child)| Change::Fork { parent, child }),
        3 => (id(), 0usize..7).prop_map(|(sequence, dropped)| Change::Truncate { sequence, dropped }),
        1 => (id(), 1usize..9).prop_map(|(sequence, window)| Change::Slide { sequence, window }),
        2 => id().prop_map(Change::Free),
    ]
}

#[derive(Clone, Default)]
struct Kept {
    /// They are all different.
    keys: Vec<f32>,
    freed: usize,
    /// The keys before its own that the window which last freed some shows a token.
    left: usize,
}

struct Engine {
    attention: Attention<Cpu>,
    cache: KvCache<Cpu>,
    pages: PageAllocator,
    page_size: usize,
    model: BTreeMap<u64, Kept>,
    written: f32,
}

impl Engine {
    fn new(page_size: usize) -> Result<Self> {
        let attention = attention(Spec::new(1, 1, 1, DType::F32).paged(page_size))?;
        let cache = KvCache::new(&attention, PAGES, KvLayout::TokenMajor)?;
        let pages = PageAllocator::new(PAGES, page_size)?;
        Ok(Self { attention, cache, pages, page_size, model: BTreeMap::new(), written: 0.0 })
    }

    fn change(&mut self, change: Change) {
        match change {
            Change::Fork { parent, child } => {
                let is_new = self.model.get(&child).is_none_or(|kept| kept.keys.is_empty());
                let forked = self.model.get(&parent).cloned().filter(|_| is_new);
                assert_eq!(self.pages.fork(parent, child).is_ok(), forked.is_some());
                self.model.extend(forked.map(|keys| (child, keys)));
            }
            Change::Truncate { sequence, dropped } => {
                let Some(Kept { keys, freed, left }) = self.model.get_mut(&sequence) else {
                    return;
                };
                let len = keys.len().saturating_sub(dropped);
                let is_valid = len.saturating_sub(*left) >= *freed || len == 0;
                assert_eq!(self.pages.truncate(sequence, len).is_ok(), is_valid);
                if is_valid {
                    keys.truncate(len);
                    *freed = len.min(*freed);
                }
            }
            Change::Slide { sequence, window } => {
                self.pages.free_hidden(sequence, Mask::sliding_window(window));
                let Some(Kept { keys, freed, left }) = self.model.get_mut(&sequence) else {
                    return;
                };
                let hidden = keys.len().saturating_sub(window - 1);
                if hidden - hidden % self.page_size > *freed {
                    (*freed, *left) = (hidden - hidden % self.page_size, window - 1);
                }
            }
            Change::Free(sequence) => {
                self.pages.free(sequence);
                self.model.remove(&sequence);
            }
        }
    }

    fn holders(&self, page: i64) -> usize {
        let tables = self.model.keys().flat_map(|&sequence| self.pages.block_table(sequence));
        tables.filter(|&&held| i64::from(held) == page).count()
    }

    fn step(&mut self, appends: BTreeMap<u64, usize>) -> Result<()> {
        let (mut slots, mut new) = (Vec::new(), Vec::new());
        for (sequence, tokens) in appends {
            let (needed, free) =
                (self.pages.pages_needed(sequence, tokens), self.pages.free_pages());
            let appended = self.pages.append(sequence, tokens).map(|given| slots.extend(given));
            assert_eq!(appended.is_ok(), needed <= free);
            assert_eq!(self.pages.free_pages(), if needed <= free { free - needed } else { free });
            if appended.is_ok() {
                let keys = Vec::from_iter((1..=tokens).map(|i| self.written + i as f32));
                self.written += tokens as f32;
                self.model.entry(sequence).or_default().keys.extend(&keys);
                new.extend(keys);
            }
        }
        for slot in &slots {
            assert_eq!(self.holders(slot / self.page_size as i64), 1, "slot {slot} is shared");
        }
        self.cache.copy_pages(self.attention.runtime().device(), &self.pages.take_copies())?;
        let new = scalars(&new);
        self.cache.append(&self.attention.plan_append(&slots)?, new, new)
    }

    fn assert_agrees_with_the_model(&self) {
        let (size, mut held) = (self.page_size, BTreeSet::new());
        for tensor in self.cache.tensors() {
            let stored = tensor.to_f32(self.attention.runtime().device()).unwrap();
            for (&sequence, Kept { keys, freed, .. }) in &self.model {
                let table = self.pages.block_table(sequence);
                assert_eq!(
                    (self.pages.seq_len(sequence), table.len()),
                    (keys.len(), keys.len().div_ceil(size))
                );
                let read = (*freed..keys.len())
                    .map(|key| stored[table[key / size] as usize * size + key % size]);
                assert_eq!(Vec::from_iter(read), keys[*freed..]);
                held.extend(table[freed / size..].iter().copied());
            }
        }
        assert_eq!(held.len() + self.pages.free_pages(), PAGES);
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn no_page_is_leaked_or_written_while_shared_and_each_sequence_keeps_its_keys(
        page_size in 1usize..5,
        steps in vec((prop::collection::btree_map(0u64..4, 0usize..6, 0..4), vec(change(), 0..4)), 0..30),
    ) {
        let mut engine = Engine::new(page_size).unwrap();
        for (appends, changes) in steps {
            engine.step(appends).unwrap();
            changes.into_iter().for_each(|change| engine.change(change));
            engine.assert_agrees_with_the_model();
        }
        (0..4).for_each(|sequence| engine.pages.free(sequence));
        prop_assert_eq!(engine.pages.free_pages(), PAGES);
    }

    #[test]
    fn copies_happen_in_order_and_touch_only_the_view(
        copies in vec((0usize..4, 0usize..4), 0..8),
        order in Just([0, 1, 2]).prop_shuffle(),
        width in 1usize..4,
    ) {
        // The pages' axis may lie at any depth in memory, and the last axis may have gaps.
        let (shape, mut strides, mut stride) = ([4, 2, width], [0; 3], 1);
        for axis in order {
            strides[axis] = stride;
            stride *= [4, 2, 3][axis];
        }
        let mut bytes = Vec::from_iter(0..24u8);
        let mut expected = bytes.clone();
        for (from, to) in copies.iter().map(|&(from, to)| (from * strides[0], to * strides[0])) {
            for within in (0..2 * width).map(|i| i / width * strides[1] + i % width * strides[2]) {
                expected[to + within] = expected[from + within];
            }
        }
        let cache = TensorMut::strided(ViewMut::new(&mut bytes[..]), DType::U8, &shape, &strides);
        copy_pages(&Cpu::builder().threads(1).build().unwrap(), cache.unwrap(), &copies).unwrap();
        prop_assert_eq!(bytes, expected);
    }
}

#[test]
fn a_copy_takes_a_pages_scales_with_it() -> Result<()> {
    let spec = Spec::new(1, 1, 1, DType::F32).paged(1).with_kv_dtype(DType::I8);
    let attention = attention(spec.with_kv_format(KvFormat::Scaled { groups: 1 }))?;
    let (device, new) = (attention.runtime().device(), scalars(&[254.0]));
    let mut cache = KvCache::new(&attention, 3, KvLayout::HeadMajor)?;
    cache.append(&attention.plan_append(&[0])?, new, new)?;
    let beyond = cache.copy_pages(device, &[(0, 1), (0, 3)]);
    assert_refused(beyond, "copies[1] is from page 0 to page 3");
    cache.copy_pages(device, &[(0, 2)])?;
    for (tensor, scales) in cache.tensors().into_iter().zip(cache.scale_tensors()) {
        assert_eq!(tensor.to_f32(device)?, [127.0, 0.0, 127.0]);
        assert_eq!(scales.unwrap().to_f32(device)?, [2.0, 0.0, 2.0]);
    }
    Ok(())
}

#[test]
fn a_sequence_cannot_be_truncated_to_more_than_it_has() {
    let mut pages = PageAllocator::new(2, 4).unwrap();
    assert_eq!(pages.append(0, 5).unwrap().len(), 5);
    assert_refused(pages.truncate(0, 6), "sequence 0 has 5 keys, so cannot keep 6");
}
