//! The planner's rules, as properties of random batches and policies.

use std::{collections::HashSet, ops::Range};

use proptest::{collection::vec, option, prelude::*, sample::select};

use super::*;
use crate::{Bucket, DType, Mask, Span};

const LEAF_KEYS: usize = 64;

#[derive(Debug)]
struct Planned {
    spec: Spec,
    batch: CheckedBatch,
    policy: Policy,
}

/// New tokens, keys, and the keys at which it leaves a trunk and then one of two branches.
type Shape = (usize, usize, [usize; 2], u32);

fn batch_of(shapes: &[Shape], page_size: usize, mask: Mask, k_offset: i64) -> CheckedBatch {
    let mut batch = CheckedBatch { mask, ..CheckedBatch::default() };
    let mut first_query = 0;
    for (&(tokens, keys, [trunk, branch], side), index) in shapes.iter().zip(3..) {
        let mut sequence = CheckedSequence {
            queries: Span { row: 0, start: first_query, len: tokens },
            keys: Span { len: keys, ..Span::default() },
            q_offset: k_offset + keys as i64 - tokens as i64,
            k_offset,
            first_query,
            ..CheckedSequence::default()
        };
        if let Some(last) = tokens.checked_sub(1) {
            let keys =
                sequence.visible_keys(&mask, 0).start..sequence.visible_keys(&mask, last).end;
            sequence.visible = if keys.is_empty() { 0..0 } else { keys };
        }
        let owner = |key| [(trunk, 0), (trunk + branch, 1 + side)].into_iter().find(|x| key < x.0);
        let page = |column| owner(column * page_size).map_or(index, |x| x.1) << 16 | column as u32;
        let columns = sequence.visible.start / page_size..sequence.visible.end.div_ceil(page_size);
        sequence.pages = batch.pages.len()..batch.pages.len() + columns.len();
        batch.pages.extend(columns.map(page));
        batch.sequences.push(sequence);
        first_query += tokens;
    }
    batch
}

fn kernel_policy(rows: usize, items_wanted: usize) -> KernelPolicy {
    let split_keys = 128..=1 << 24;
    KernelPolicy {
        rows,
        shared_rows: rows,
        split_keys,
        keys_per_row: 0,
        items_wanted,
        few_rows: None,
        joins_within_item: false,
    }
}

fn steps() -> impl Strategy<Value = Planned> {
    let kernel = || (1..40usize, 1..64usize).prop_map(|(rows, items)| kernel_policy(rows, items));
    let joins = select(&[Joins::InOrder, Joins::AsTree { leaf_keys: LEAF_KEYS }][..]);
    let policy = (kernel(), kernel(), 0..12usize, joins).prop_map(
        |(prefill, decode, most_decode_rows, joins)| Policy {
            prefill,
            decode,
            most_decode_rows,
            joins,
        },
    );
    let lens = select(&[0, 300, 700, 1024][..]);
    let shape = (prop_oneof![0..4usize, 0..30usize], 0..2500usize, [lens.clone(), lens], 0..2u32);
    let k_offset = prop_oneof![Just(0), -5000..5000i64];
    let batch = (vec(shape, 0..7), select(&[1, 16, 48][..]), option::weighted(0.2, 1..900usize));
    (policy, batch, k_offset, 1..5usize).prop_map(
        |(policy, (shapes, page_size, window), k_offset, group)| {
            let mask = window.map_or(Mask::causal(), Mask::sliding_window);
            let spec = Spec::new(2 * group, 2, 8, DType::F32).paged(page_size);
            Planned { spec, batch: batch_of(&shapes, page_size, mask, k_offset), policy }
        },
    )
}

impl Planned {
    fn plan(&self) -> Work {
        let mut work = Work::new(self.spec);
        work.refill(&self.batch, &self.policy).unwrap();
        work
    }

    fn page_of(&self, sequence: usize, key: usize) -> u32 {
        let (sequence, size) = (&self.batch.sequences[sequence], self.spec.page_size.unwrap());
        self.batch.pages[sequence.pages.clone()][key / size - sequence.visible.start / size]
    }
}

fn items(work: &Work) -> impl Iterator<Item = Item<'_>> {
    work.jobs.iter().flat_map(|job| {
        (0..job.splits()).flat_map(move |split| (0..job.tiles()).map(move |i| job.item(i, split)))
    })
}

/// The keys of each split of each row of a sequence.
fn splits_of_rows(work: &Work, sequence: usize) -> Vec<Vec<Range<usize>>> {
    let SequenceWork { rows, splits, .. } = work.sequences[sequence];
    let mut found = vec![vec![None; splits]; rows];
    for item in items(work) {
        for row in work.rows(&item).filter(|row| row.sequence == sequence) {
            let place = &mut found[row.query * work.spec.group_size() + row.head][item.split];
            assert_eq!(place.replace(item.keys.clone()), None);
        }
    }
    found.into_iter().map(|row| row.into_iter().map(Option::unwrap).collect()).collect()
}

proptest! {
    #[test]
    fn each_row_meets_each_visible_key_once_and_in_order(step in steps()) {
        let work = step.plan();
        for (index, sequence) in step.batch.sequences.iter().enumerate() {
            for splits in splits_of_rows(&work, index) {
                prop_assert!(!splits.is_empty());
                prop_assert!(splits.into_iter().flatten().eq(sequence.visible.clone()));
            }
        }
    }

    #[test]
    fn a_step_is_within_the_bounds_of_its_own_shape(
        mut step in steps(),
        keys_per_row in select(&[0, 3, 16][..]),
        longest in select(&[128, 512, 1 << 24][..]),
        [joins_within_item, invariant] in any::<[bool; 2]>(),
        list_entries in option::weighted(0.3, 0..100usize),
    ) {
        let Planned { spec, batch, policy } = &mut step;
        *spec = list_entries.map_or(*spec, |entries| spec.with_key_lists(entries, 7));
        (spec.invariant, policy.joins) = (invariant, Joins::InOrder);
        for kernel in [&mut policy.prefill, &mut policy.decode] {
            (kernel.keys_per_row, kernel.split_keys) = (keys_per_row, 128..=longest);
            kernel.joins_within_item = joins_within_item;
        }
        let tokens = || batch.sequences.iter().map(|each| each.queries.len);
        let keys = batch.sequences.iter().map(|each| each.keys.len).sum();
        let shape = Bucket::new(tokens().len(), tokens().sum(), tokens().max().unwrap_or(0), keys);

        let work = step.plan();
        prop_assert!(work.partials <= step.policy.most_partials(&step.spec, &shape));
        for phase in [Phase::Prefill, Phase::Decode] {
            let own = || items(&work).filter(|item| item.job.phase == phase);
            let bounds = step.policy.bounds(&step.spec, &shape, phase);
            prop_assert!(own().count() <= bounds.items);
            prop_assert!(own().map(|item| item.keys.len()).sum::<usize>() <= bounds.keys);
        }
    }

    #[test]
    fn each_partial_is_written_once(step in steps()) {
        let work = step.plan();
        let mut written: Vec<_> =
            items(&work).flat_map(|item| work.rows(&item)).filter_map(|row| row.partial).collect();
        written.sort_unstable();
        prop_assert!(written.into_iter().eq(0..work.partials));
    }

    #[test]
    fn a_sequence_is_cut_so_that_it_keeps_the_bits_that_it_has_alone(step in steps()) {
        let work = step.plan();
        for (index, sequence) in step.batch.sequences.iter().enumerate() {
            let Some(splits) = splits_of_rows(&work, index).pop() else { continue };
            let mut alone = Work::new(step.spec);
            let batch = CheckedBatch { sequences: vec![sequence.clone()], ..step.batch.clone() };
            alone.refill(&batch, &step.policy).unwrap();
            prop_assert_eq!(work.sequences[index].phase, alone.sequences[0].phase);
            if step.policy.joins == Joins::InOrder {
                prop_assert_eq!(Some(splits), splits_of_rows(&alone, 0).pop());
                continue;
            }
            // The smallest subtree that holds a split holds no other key of the sequence.
            let origin = origin(&step.spec, sequence);
            for keys in splits.into_iter().filter(|keys| !keys.is_empty()) {
                let (first, last) = (origin + keys.start, origin + keys.end - 1);
                let low_bits = ((first ^ last) + 1).next_power_of_two().max(LEAF_KEYS) - 1;
                let Range { start, end } = sequence.visible;
                prop_assert_eq!((first & !low_bits).max(origin + start), first);
                prop_assert_eq!((last | low_bits).min(origin + end - 1), last);
            }
        }
    }

    #[test]
    fn the_rows_of_an_item_have_the_same_pages(step in steps()) {
        let work = step.plan();
        for item in items(&work) {
            let sequences: HashSet<_> = work.rows(&item).map(|row| row.sequence).collect();
            for key in item.keys {
                let mut pages = sequences.iter().map(|&sequence| step.page_of(sequence, key));
                let first = pages.next();
                prop_assert!(pages.all(|page| Some(page) == first));
            }
        }
    }

    #[test]
    fn segments_hold_just_the_keys_that_some_row_sees(step in steps()) {
        let (work, batch) = (step.plan(), &step.batch);
        for item in items(&work) {
            let segments = work.segments(batch, &item);
            prop_assert!(item.job.is_shared() || segments.len() <= 3);
            let seen = |row: Row| batch.sequences[row.sequence].visible_keys(&batch.mask, row.query);
            let seen: Vec<_> = work.rows(&item).map(seen).collect();
            for key in item.keys {
                let count = seen.iter().filter(|keys| keys.contains(&key)).count();
                let segment = segments.iter().find(|segment| segment.keys.contains(&key));
                prop_assert_eq!(segment.map(|x| x.is_whole), (count > 0).then_some(count == seen.len()));
            }
        }
    }
}

fn step_of(spec: Spec, shapes: &[Shape], joins: Joins) -> Planned {
    let (prefill, decode) = (kernel_policy(128, 256), kernel_policy(16, 256));
    let policy = Policy { prefill, decode, most_decode_rows: 16, joins };
    Planned { spec: spec.paged(16), batch: batch_of(shapes, 16, Mask::causal(), 0), policy }
}

#[test]
fn any_sequence_with_few_rows_and_many_keys_is_split() {
    for tokens in 1..=64 {
        let spec = Spec::new(32, 8, 128, DType::F16);
        let work = step_of(spec, &[(tokens, 8192, [0, 0], 0)], Joins::InOrder).plan();
        assert!(items(&work).count() * spec.kv_heads >= 256, "{tokens} tokens");
    }
}

#[test]
fn nested_prefixes_are_each_read_once() {
    let shapes = [0, 1, 0, 1].map(|side| (1, 3000, [1000, 1000], side));
    let joins = Joins::AsTree { leaf_keys: LEAF_KEYS };
    let work = step_of(Spec::new(8, 2, 64, DType::F16), &shapes, joins).plan();
    let read: usize = items(&work).map(|item| item.keys.len()).sum();
    assert_eq!(read, 960 + 2 * (1984 - 960) + 4 * (3000 - 1984));
}

#[test]
fn with_key_lists_a_tile_has_one_token_and_the_length_costs_nothing() {
    let spec = Spec::new(40, 2, 64, DType::F16).with_key_lists(16, 32);
    let work = step_of(spec, &[(3, 1 << 19, [0, 0], 0)], Joins::InOrder).plan();
    assert!(items(&work).all(|item| work.tokens(&item).count() == 1));
    assert_eq!(items(&work).map(|item| item.rows.len() * item.keys.len()).sum::<usize>(), 60 * 512);
}
