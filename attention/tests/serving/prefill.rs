//! How prompts are grouped and laid out.

use heedful::{
    Bucket,
    bucket::{BucketSet, CostModel, Ladder},
    prefill::{Group, Layout, Prompt, group, group_as},
};
use proptest::{collection::vec, prelude::*};

use crate::{assert_refused, ladder, seeded};

fn buckets(costs: CostModel) -> BucketSet {
    let (tokens, context) = (Ladder::linear(128, 128, 4096).unwrap(), ladder([0, 1024]));
    let set = BucketSet::builder(Bucket::new(8, 4096, 4096, 16_384)).costs(costs);
    let set = set.merged_prefill(&tokens, &context);
    set.padded_prefill(&ladder([2, 4, 8]), &tokens, &context).build().unwrap()
}

fn total(groups: &[Group]) -> f64 {
    groups.iter().map(Group::cost).sum()
}

/// The chosen groups, once they are known to be cheaper than all the prompts in `loser`.
fn winners(lengths: &[usize], loser: Layout) -> Vec<(Layout, Vec<usize>)> {
    let set = buckets(CostModel::new(1.0, 1e-3, 200.0).unwrap().dense());
    let prompts = Vec::from_iter(lengths.iter().copied().map(Prompt::new));
    let chosen = group(&prompts, &set).unwrap();
    assert!(total(&chosen) < total(&group_as(loser, &prompts, &set).unwrap()));
    chosen.iter().map(|group| (group.layout(), group.prompts().collect())).collect()
}

#[test]
fn merging_wins_for_short_prompts_of_unlike_lengths() {
    assert_eq!(winners(&[200, 10, 30], Layout::Padded), [(Layout::Merged, vec![0, 1, 2])]);
}

#[test]
fn padding_wins_on_a_dense_device_for_long_prompts_of_like_lengths() {
    assert_eq!(winners(&[1000; 4], Layout::Merged), [(Layout::Padded, vec![0, 1, 2, 3])]);
}

#[test]
fn one_step_may_use_both_layouts_and_beat_each() {
    for loser in [Layout::Merged, Layout::Padded] {
        let expected = [(Layout::Merged, vec![1, 3, 4]), (Layout::Padded, vec![0, 2])];
        assert_eq!(winners(&[1020, 40, 1020, 20, 60], loser), expected);
    }
}

#[test]
fn positions_slots_and_last_tokens_follow_the_layout_and_padding_has_no_slot() {
    let set = BucketSet::builder(Bucket::new(2, 6, 6, 20));
    let set = set.buckets([Bucket::new(2, 8, 4, 20)]).build().unwrap();
    let prompts = [Prompt::new(3).after(5), Prompt::new(2)];
    let table: [&[i32]; 2] = [&[-1, 7], &[2]];
    let arrays = |layout| {
        let [group] = &group_as(layout, &prompts, &set).unwrap()[..] else { panic!("one group") };
        let slots = group.slot_mapping(4, |prompt| table[prompt]).unwrap();
        (group.shape(), group.positions(), slots, group.last_token_indices())
    };
    assert_eq!(
        arrays(Layout::Merged),
        ([1, 6], vec![5, 6, 7, 0, 1, 0], vec![29, 30, 31, 8, 9, -1], vec![2, 4])
    );
    assert_eq!(
        arrays(Layout::Padded),
        ([2, 4], vec![5, 6, 7, 0, 0, 1, 0, 0], vec![29, 30, 31, -1, 8, 9, -1, -1], vec![2, 5])
    );
}

#[test]
fn a_bad_prompt_or_block_table_is_refused_by_its_index() {
    let set = buckets(CostModel::default());
    assert_refused(
        group(&[5, 0].map(Prompt::new), &set),
        "prompt 1: the number of new tokens is 0",
    );
    assert_refused(group(&[5, 4097].map(Prompt::new), &set), "prompt 1: the batch has 4097 new");
    assert_refused(
        group(&[Prompt::new(1).after(usize::MAX)], &set),
        "prompt 0: the number of keys",
    );

    let group = &group(&[Prompt::new(5).after(1)], &set).unwrap()[0];
    assert_refused(group.slot_mapping(4, |_| &[0]), "block_table[0] has 1 entries");
    assert_refused(group.slot_mapping(4, |_| &[0, -1]), "block_table[0][1] is -1");
    assert_refused(group.batch(), "prompt 0 follows 1 cached keys");
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn the_choice_places_each_prompt_once_and_never_costs_more_than_a_fixed_layout(
        prompts in vec((1usize..1200, prop_oneof![Just(0), 0usize..1000]), 0..12),
        (per_pair, per_launch, dense) in (0.0..0.002, 0.0..500.0, any::<bool>()),
    ) {
        let costs = CostModel::new(1.0, per_pair, per_launch).unwrap();
        let set = buckets(if dense { costs.dense() } else { costs });
        let prompts = Vec::from_iter(prompts.iter().map(|&(n, context)| Prompt::new(n).after(context)));
        let chosen = group(&prompts, &set).unwrap();
        for layout in [Layout::Merged, Layout::Padded] {
            prop_assert!(total(&chosen) <= total(&group_as(layout, &prompts, &set).unwrap()));
        }

        let mut placed = Vec::from_iter(chosen.iter().flat_map(Group::prompts));
        placed.sort_unstable();
        prop_assert_eq!(placed, Vec::from_iter(0..prompts.len()));
        for group in chosen {
            let shape = group.paged_batch(|_| &[0; 0]).shape();
            prop_assert!(group.bucket().covers(&shape) && set.limits().covers(&shape));
        }
    }

    #[test]
    fn no_other_way_to_cut_the_sorted_prompts_is_cheaper(
        mut lengths in vec(1usize..1200, 1..12),
        (per_pair, per_launch, dense) in (0.0..0.002, 0.0..500.0, any::<bool>()),
    ) {
        let costs = CostModel::new(1.0, per_pair, per_launch).unwrap();
        let set = buckets(if dense { costs.dense() } else { costs });
        lengths.sort_unstable();
        let prompts = Vec::from_iter(lengths.into_iter().map(Prompt::new));
        let mut least = vec![0.0];
        for end in 1..=prompts.len() {
            let cuts = (0..end).flat_map(|start| [(start, Layout::Merged), (start, Layout::Padded)]);
            let totals = cuts.map(|(start, layout)| {
                least[start] + total(&group_as(layout, &prompts[start..end], &set).unwrap())
            });
            least.push(totals.fold(f64::INFINITY, f64::min));
        }
        prop_assert!(total(&group(&prompts, &set).unwrap()) <= least[prompts.len()] * (1.0 + 1e-12));
    }
}
