//! The keys that each constructor shows, and what planning makes of them.

use std::ops::Range;

use heedful::{hal::View, *};
use proptest::{collection::vec, prelude::*};

use crate::{assert_near, assert_refused, attention, means_of, seeded};

/// Each query's keys among the first `keys`, as a row of `#` and `.`.
fn picture(ranges: Result<KeyRanges>, keys: u32) -> Vec<String> {
    let cell = |ranges: &[Range<u32>], key| {
        if ranges.iter().any(|r| r.contains(&key)) { '#' } else { '.' }
    };
    ranges.unwrap().iter().map(|ranges| (0..keys).map(|key| cell(ranges, key)).collect()).collect()
}

fn batch<const N: usize>(lens: [(usize, usize); N]) -> Batch {
    lens.into_iter().map(|(new, keys)| Sequence::new(new, keys)).collect()
}

#[test]
fn the_tokens_of_a_span_see_each_other_and_nothing_later() {
    let spans = [vec![4..6, 0..2, 3..5, 1..1], vec![]];
    assert_eq!(
        picture(KeyRanges::from_spans(&batch([(6, 7), (1, 2)]), &spans), 7),
        ["##.....", "###....", "#####..", "######.", "######.", "#######", "##....."]
    );
}

#[test]
fn each_sequence_is_causal_or_not() {
    let ranges = KeyRanges::causal_for(&batch([(2, 3), (2, 3)]), &[true, false]);
    assert_eq!(picture(ranges, 3), ["##.", "###", "###", "###"]);
}

#[test]
fn first_keys_and_a_window_go_by_where_a_query_stands_among_the_stored_keys() {
    let rows = |sequence| {
        picture(KeyRanges::first_keys_and_window(&Batch::from_iter([sequence]), 2, 2), 6)
    };
    assert_eq!(rows(Sequence::new(3, 6)), ["####..", "##.##.", "##..##"]);
    let before_the_keys = Sequence::new(3, 6).k_offset(100).q_offset(99);
    assert_eq!(rows(before_the_keys), ["......", "#.....", "##...."]);
}

#[test]
fn a_draft_sees_the_context_and_its_ancestors() {
    let ranges = KeyRanges::from_parents(&batch([(5, 6), (2, 2)]), &[-1, 0, 0, 2, -1, -1, 0]);
    assert_eq!(ranges.as_ref().unwrap().most_per_query(), 2);
    assert_eq!(
        picture(ranges, 6),
        ["##....", "###...", "##.#..", "##.##.", "#....#", "#.....", "##...."]
    );
}

#[test]
fn a_bad_argument_is_refused_by_name() {
    let two = batch([(2, 2)]);
    assert_refused(
        KeyRanges::from_array(&[0, 1, 0, 2, 0, 1, 0, -2], 2, 2),
        "key_ranges[1][1][1] is -2",
    );
    assert_refused(KeyRanges::from_array(&[0, 1], 2, usize::MAX), "key_ranges has 2 bounds");
    assert_refused(KeyRanges::from_parents(&two, &[-1, 1]), "parents[1] is 1");
    assert_refused(KeyRanges::from_parents(&two, &[-1]), "parents has 1 entries");
    assert_refused(KeyRanges::causal_for(&two, &[]), "causal has 0 entries");
    let backwards = Range { start: 2, end: 1 };
    assert_refused(KeyRanges::from_spans(&two, &[[backwards]]), "spans[0][0] is 2..1");
    assert_refused(KeyRanges::first_keys_and_window(&two, 1, 0), "window is 0");
    let endless = batch([(usize::MAX, 1)]);
    assert_refused(KeyRanges::first_keys_and_window(&endless, 1, 1), "but the limit is");
}

#[test]
fn a_mask_with_other_numbers_or_too_many_runs_has_no_ranges() {
    let of =
        |row: &[f32], most| KeyRanges::from_mask(Tensor::from_slice(row, &[1, row.len()])?, most);
    let hidden = f32::NEG_INFINITY;
    assert_eq!(picture(of(&[-0.0, hidden, 0.0], 2).map(Option::unwrap), 3), ["#.#"]);
    assert_eq!(of(&[0.0, hidden, 0.0], 1), Ok(None));
    for other in [f32::MIN, 1.0, f32::INFINITY, f32::NAN] {
        assert_eq!(of(&[0.0, other], 9), Ok(None));
    }
    assert_refused(
        KeyRanges::from_mask(Tensor::from_slice(&[0i32], &[1, 1]).unwrap(), 1),
        "mask is i32",
    );
    let transposed = Tensor::from_slice(&[0.0; 4], &[2, 2]).unwrap().transpose(0, 1).unwrap();
    assert_refused(KeyRanges::from_mask(transposed, 1), "last axis has stride 2");
}

#[test]
fn ranges_and_the_spec_must_agree() {
    let spec = Spec::new(1, 1, 1, DType::F32);
    let plan = |spec, ranges: Option<&[i32]>, mask| {
        let mut batch = batch([(1, 9)]);
        if let Some(bounds) = ranges {
            batch.set_key_ranges(KeyRanges::from_array(bounds, bounds.len() / 4, 2)?);
        }
        attention(spec)?.plan(&batch, mask)
    };
    let (two, one, full) = (Some(&[0, 1, 7, 8][..]), spec.with_key_ranges(1), Mask::full());
    assert_refused(plan(spec, two, full), "the spec lacks Spec::with_key_ranges");
    assert_refused(plan(one, None, full), "Batch::set_key_ranges gave none");
    assert_refused(plan(one, Some(&[]), full), "key_ranges has 0 tokens, but the batch has 1");
    assert_refused(
        plan(one, two, full),
        "key_ranges[0] has 2 separate ranges, but the spec allows 1",
    );
    assert!(plan(one, two, Mask::sliding_window(4)).is_ok());
}

#[test]
fn pages_that_no_range_touches_may_be_freed_and_the_rest_are_checked() {
    let spec = Spec::new(1, 1, 1, DType::F32).paged(2).with_key_ranges(2);
    let run = |table: [i64; 5]| {
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(1, 10), table);
        batch.set_key_ranges(KeyRanges::first_keys_and_window(&batch, 1, 3)?);
        let cache = Tensor::from_slice(&[1.0, f32::NAN, f32::NAN, 2.0, 3.0, 6.0], &[3, 2, 1, 1])?;
        means_of(spec, &batch, Mask::causal(), cache)
    };
    assert_near(&run([0, -1, 900, 1, 2]).unwrap(), &[3.0], 1e-6);
    assert_refused(run([0, -1, -1, -1, 2]), "block_table[0][3] is -1");
    assert_refused(run([0, -1, -1, 1, 3]), "block_table[0][4] is 3, but the cache has 3 pages");
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn any_ranges_become_sorted_separate_ones_with_the_same_keys(bounds in vec(0i64..20, 12)) {
        let ranges = KeyRanges::from_array(&bounds, 1, 6).unwrap();
        let merged = ranges.iter().next().unwrap();
        prop_assert!(merged.iter().all(|keys| !keys.is_empty()));
        prop_assert!(merged.is_sorted_by(|a, b| a.end < b.start));
        for key in 0..20 {
            let is_given = bounds.chunks(2).any(|pair| (pair[0]..pair[1]).contains(&key));
            prop_assert_eq!(merged.iter().any(|keys| keys.contains(&(key as u32))), is_given);
        }
    }

    #[test]
    fn a_mask_of_any_type_and_strides_gives_its_own_keys(runs in vec(1usize..150, 1..20), padding in 0usize..3) {
        let shown = Vec::from_iter((0..).zip(runs).flat_map(|(run, len)| vec![run % 2 == 0; len]));
        let keys = shown.len() / 4;
        let expected = (0..4).map(|row| {
            String::from_iter(shown[row * keys..][..keys].iter().map(|&shows| if shows { '#' } else { '.' }))
        });
        for dtype in [DType::Bool, DType::F16, DType::BF16, DType::F32] {
            let [shows, hides] = if dtype == DType::Bool { [1.0, 0.0] } else { [0.0, f32::NEG_INFINITY] };
            let row = |row: usize| {
                let values = shown[row * keys..][..keys].iter().map(move |&on| if on { shows } else { hides });
                values.chain(vec![f32::NAN; padding])
            };
            let (bytes, width) = (dtype.encode_all(&Vec::from_iter((0..4).flat_map(row))), keys + padding);
            let mask = Tensor::strided(View::new(&bytes[..]), dtype, &[2, 2, keys], &[2 * width, width, 1]);
            let ranges = KeyRanges::from_mask(mask.unwrap(), 20).map(Option::unwrap);
            prop_assert_eq!(picture(ranges, keys as u32), Vec::from_iter(expected.clone()));
        }
    }
}
