//! Who holds which page.

use std::collections::HashSet;

use heedful::{Mask, PageAllocator};
use proptest::{collection::vec, prelude::*};

use crate::{assert_refused, seeded};

#[test]
fn a_sequence_that_does_not_fit_changes_nothing() {
    let mut pages = PageAllocator::new(3, 4).unwrap();
    assert_eq!(Vec::from_iter(pages.append(0, 5).unwrap()), [0, 1, 2, 3, 4]);
    assert_refused(pages.append(1, 5), "needs 2 more pages, but 1 of 3 are free");
    assert_refused(pages.append(0, usize::MAX), "but the limit is");
    assert_eq!((pages.free_pages(), pages.seq_len(0), pages.seq_len(1)), (1, 5, 0));
}

#[test]
fn a_window_or_a_chunk_lets_a_long_sequence_live_in_few_pages() {
    for (mask, peak) in [(Mask::sliding_window(8), 3), (Mask::causal().with_chunk(8), 2)] {
        let mut pages = PageAllocator::new(3, 4).unwrap();
        for _ in 0..100 {
            assert_eq!(pages.append(9, 1).unwrap().len(), 1);
            pages.free_hidden(9, mask);
        }
        assert_eq!(pages.peak_pages(), peak);
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn each_page_has_one_owner_and_exactly_the_hidden_ones_are_freed(
        steps in vec((0u64..4, 0usize..12, 0..6), 0..60),
        page_size in 1usize..6,
        window in 1usize..20,
    ) {
        let mut pages = PageAllocator::new(1000, page_size).unwrap();
        for (sequence, tokens, fate) in steps {
            let start = pages.seq_len(sequence);
            let slots = Vec::from_iter(pages.append(sequence, tokens).unwrap());
            let slot = |key: usize| {
                pages.block_table(sequence)[key / page_size] as usize * page_size + key % page_size
            };
            prop_assert_eq!(slots, Vec::from_iter((start..start + tokens).map(|key| slot(key) as i64)));

            pages.free_hidden(sequence, Mask::sliding_window(window));
            let first_visible = (start + tokens).saturating_sub(window - 1);
            for (column, &page) in pages.block_table(sequence).iter().enumerate() {
                prop_assert_eq!(page == -1, (column + 1) * page_size <= first_visible);
            }
            if fate == 0 {
                pages.free(sequence);
            }
            let held = Vec::from_iter((0..4).flat_map(|s| pages.block_table(s)).filter(|&&p| p >= 0));
            prop_assert_eq!(HashSet::<&&i32>::from_iter(&held).len(), held.len());
            prop_assert_eq!(held.len() + pages.free_pages(), 1000);
        }
    }
}
