//! Engines' metadata arrays give the batch that one would build by hand, or an error that names them.

use heedful::{Batch, DType, Error, Mask, Result, Sequence, Spec, Tensor};

use crate::{assert_near, means_of};

const NONE: [i32; 0] = [];

fn spec() -> Spec {
    Spec::new(1, 1, 1, DType::F32).paged(4)
}

fn by_hand(sequences: &[(usize, usize, &[i32])]) -> Batch {
    let mut batch = Batch::new();
    for &(query_len, seq_len, pages) in sequences {
        batch.push_paged(Sequence::new(query_len, seq_len), pages.iter().copied());
    }
    batch
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let Err(Error::Invalid(message)) = result else { panic!("{result:?} should be {expected:?}") };
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[test]
fn vllm_and_flashinfer_describe_the_same_mixed_step() {
    let expected = by_hand(&[(1, 9, &[5, 2, 7]), (3, 4, &[1]), (0, 0, &[]), (2, 2, &[0])]);
    let table = [5, 2, 7, 1, -1, -1, 9, 9, 9, 0, 0, 0];
    let vllm = Batch::from_vllm(&spec(), &[0i32, 1, 4, 4, 6], &[9i64, 4, 0, 2], &table, 3);
    assert_eq!(vllm.as_ref(), Ok(&expected));
    // Its index buffer is longer than the step needs, and the step need not start at its front.
    let indices = [-1i64, 5, 2, 7, 1, 0, -1];
    let (starts, tables) = ([0, 1, 4, 4, 6], [1, 4, 5, 5, 6]);
    let flashinfer = Batch::from_flashinfer(&spec(), &starts, &tables, &indices, &[1, 4, 0, 2]);
    assert_eq!(flashinfer, Ok(expected));
}

#[test]
fn gaudis_padding_blocks_and_padding_rows_hold_no_keys() {
    let (list, groups, usage) = ([5, 2, 0, 1, 99], [0, 0, -1, 2, -1], [4, 3, 1, 4, -7]);
    let expected = by_hand(&[(1, 7, &[5, 2]), (1, 0, &[]), (1, 4, &[1]), (1, 0, &[])]);
    assert_eq!(Batch::from_gaudi(&spec(), 4, &list, &groups, &usage), Ok(expected));
}

#[test]
fn an_empty_step_is_valid_in_every_form() {
    assert_eq!(Batch::from_vllm(&spec(), &[0], &NONE, &NONE, 8), Ok(Batch::new()));
    assert_eq!(Batch::from_flashinfer(&spec(), &[0], &[0], &NONE, &NONE), Ok(Batch::new()));
    assert_eq!(Batch::from_gaudi(&spec(), 0, &[0], &[-1], &[1]), Ok(Batch::new()));
    assert_eq!(Batch::from_gaudi_contiguous(&spec(), 0, &NONE, &NONE), Ok(Batch::new()));
}

#[test]
fn malformed_vllm_arrays_are_named() {
    let vllm = |starts: &[i64], lens: &[i64], table: &[i32], width| {
        Batch::from_vllm(&spec(), starts, lens, table, width)
    };
    assert_refused(vllm(&[], &[], &[], 1), "query_start_loc is empty");
    assert_refused(vllm(&[1, 2], &[4], &[0], 1), "query_start_loc[0] is 1");
    assert_refused(vllm(&[0, 3, 2], &[4, 4], &[0, 1], 1), "query_start_loc[2] is 2");
    assert_refused(vllm(&[0, -1], &[4], &[0], 1), "query_start_loc[1] is -1");
    assert_refused(
        vllm(&[0, i64::MAX], &[4], &[0], 1),
        "query_start_loc[1] is 9223372036854775807",
    );
    assert_refused(vllm(&[0, 1], &[4, 4], &[0], 1), "seq_lens has 2 entries, but must have 1");
    assert_refused(vllm(&[0, 1], &[-4], &[0], 1), "seq_lens[0] is -4");
    assert_refused(vllm(&[0, 3], &[2], &[0], 1), "seq_lens[0] is 2, but must include the 3");
    assert_refused(vllm(&[0, 1], &[5], &[0], 1), "seq_lens[0] is 5, but a row of block_table");
    assert_refused(vllm(&[0, 1], &[4], &[0, 1, 2], 2), "block_table has 3 entries");
    assert_refused(vllm(&[0, 1, 2], &[4, 4], &[0], usize::MAX), "block_table has 1 entries");
}

#[test]
fn malformed_flashinfer_arrays_are_named() {
    let flashinfer = |starts: &[i32], tables: &[i32], last: &[i32]| {
        Batch::from_flashinfer(&spec(), starts, tables, &[3, 1], last)
    };
    assert_refused(flashinfer(&[2, 3], &[0, 2], &[1]), "qo_indptr[0] is 2");
    assert_refused(flashinfer(&[0, 1], &[0], &[1]), "kv_indptr has 1 entries, but must have 2");
    assert_refused(flashinfer(&[0, 1], &[2, 1], &[1]), "kv_indptr[1] is 1, but must be at least");
    assert_refused(flashinfer(&[0, 1], &[-1, 1], &[1]), "kv_indptr[0] is -1");
    assert_refused(flashinfer(&[0, 1], &[0, 3], &[1]), "kv_indptr[1] is 3, but kv_indices has 2");
    assert_refused(flashinfer(&[0, 1], &[0, 2], &[]), "last_page_len has 0 entries");
    assert_refused(flashinfer(&[0, 1], &[0, 2], &[0]), "last_page_len[0] is 0, but must be from 1");
    assert_refused(flashinfer(&[0, 1], &[0, 2], &[5]), "last_page_len[0] is 5");
    let too_long = Batch::from_flashinfer(&spec().paged(1 << 24), &[0, 1], &[0, 2], &[0, 1], &[1]);
    assert_refused(too_long, "kv_indptr gives sequence 0 16777217 keys");
}

#[test]
fn malformed_gaudi_arrays_are_named() {
    let gaudi =
        |groups: &[i32], usage: &[i32]| Batch::from_gaudi(&spec(), 2, &[7, 8], groups, usage);
    assert_refused(gaudi(&[0], &[4]), "block_list has 2 entries, but must have 1");
    assert_refused(gaudi(&[0, 1], &[4]), "block_usage has 1 entries, but must have 2");
    assert_refused(gaudi(&[0, 2], &[4, 4]), "block_groups[1] is 2");
    assert_refused(gaudi(&[0, -2], &[4, 4]), "block_groups[1] is -2");
    assert_refused(gaudi(&[1, 0], &[4, 4]), "use Batch::from_gaudi_contiguous");
    assert_refused(gaudi(&[0, 1], &[4, 0]), "block_usage[1] is 0");
    assert_refused(gaudi(&[0, 1], &[5, 4]), "block_usage[0] is 5");
    assert_refused(gaudi(&[0, 0], &[3, 4]), "block_usage[0] is 3, but every block of row 0");
    assert_refused(
        Batch::from_gaudi_contiguous(&spec(), 1, &[0, 0], &[3, 2]),
        "block_usage[0] is 3",
    );
    assert_refused(Batch::from_gaudi_contiguous(&spec(), usize::MAX, &NONE, &NONE), "rows is");
}

#[test]
fn engines_need_a_valid_page_size() {
    let unpaged = Spec::new(1, 1, 1, DType::F32);
    assert_refused(Batch::from_vllm(&unpaged, &[0], &NONE, &NONE, 0), "no page_size");
    assert_refused(Batch::from_vllm(&unpaged.paged(0), &[0, 1], &[1], &[0], 1), "page_size is 0");
}

/// With all scores equal, a row's output is the mean of the slot numbers that it sees.
fn mean_slots(spec: Spec, batch: &Batch, mask: Mask) -> Result<Vec<f32>> {
    let slots = Vec::from_iter((0..24u8).map(f32::from));
    means_of(spec, batch, mask, Tensor::from_slice(&slots, &[6, 4, 1, 1])?)
}

/// Row 0 has two keys in block 0, and blocks 2 and 5. Row 1 has one key in block 1, and block 4.
fn contiguous() -> Batch {
    Batch::from_gaudi_contiguous(&spec(), 2, &[0, 1, 0, -1, 1, 0], &[2, 1, 4, 1, 4, 4]).unwrap()
}

#[test]
fn the_contiguous_layout_reads_just_the_used_slots() {
    // A window as long as the longest row hides nothing, so order still cannot matter.
    for mask in [Mask::causal(), Mask::sliding_window(10)] {
        let means = mean_slots(spec(), &contiguous(), mask).unwrap();
        assert_near(&means, &[125.0 / 10.0, 74.0 / 5.0], 1e-4);
    }
}

#[test]
fn the_contiguous_layout_is_refused_where_order_matters() {
    for (spec, mask, feature) in [
        (spec(), Mask::sliding_window(9), "a window or chunk"),
        (spec(), Mask::causal().with_chunk(8), "a window or chunk"),
        (spec().with_alibi(), Mask::causal(), "alibi"),
        (spec().with_mask(), Mask::causal(), "mask"),
        (spec().with_bias(), Mask::causal(), "bias"),
    ] {
        let expected = format!("the order of row 0's blocks, but {feature}");
        assert_refused(mean_slots(spec, &contiguous(), mask), &expected);
    }
}

#[test]
fn one_full_block_and_a_partial_one_have_only_one_order() {
    let batch = Batch::from_gaudi_contiguous(&spec(), 1, &[0, 0], &[1, 4]).unwrap();
    assert_eq!(mean_slots(spec(), &batch, Mask::sliding_window(2)), Ok(vec![(7.0 + 0.0) / 2.0]));
}

#[test]
fn a_freed_page_counts_only_if_a_query_sees_it() {
    let batch = Batch::from_vllm(&spec(), &[0, 1], &[8], &[-1, 3], 2).unwrap();
    assert_eq!(mean_slots(spec(), &batch, Mask::sliding_window(4)), Ok(vec![13.5]));
    assert_refused(mean_slots(spec(), &batch, Mask::sliding_window(5)), "block_table[0][0] is -1");
}
