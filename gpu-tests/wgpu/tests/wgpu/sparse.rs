//! What is skipped or shared, and that no bit depends on it.

use heedful::{DType, Mask, Runtime, Spec};
use heedful_conformance::{Case, Check, HostTensor};

use crate::{Outcome, attention::verify, devices, visibility, watched::Watched};

/// The workgroups that prefill and decode would be given for `case`.
fn workgroups(runtime: &Runtime<Watched>, case: &Case) -> Outcome<usize> {
    runtime.device().take_main_grids();
    case.run(runtime)?;
    Ok(runtime.device().take_main_grids().into_iter().sum())
}

pub fn nested_prefixes_are_read_once_and_change_no_bit() -> Outcome {
    let runtime = devices::runtime(Watched::new(devices::best()?, |word| word));
    let spec = Spec::new(2, 1, 16, DType::F32).paged(16).with_alibi();
    for tokens in [1, 3] {
        let lens = [600, 700, 610, 650, 40].map(|keys| (tokens, keys));
        let mut case = Case::random(spec, Mask::causal(), &lens, 1)?;
        assert_eq!(workgroups(&runtime, &case)?, 4 * 3 + 1);
        // Four share their first 256 keys, and two pairs that are not neighbours share 512.
        for (child, parent, pages) in [(1, 0, 16), (2, 0, 33), (3, 1, 32)] {
            let prefix = case.sequences[parent].pages[..pages].to_vec();
            case.sequences[child].pages[..pages].copy_from_slice(&prefix);
        }
        assert_eq!(workgroups(&runtime, &case)?, 1 + 2 + 4 + 1);
        case.check = Some(Check::BatchMates);
        verify(case, &runtime)?;
    }
    Ok(())
}

pub fn a_few_tokens_on_a_long_context_are_split() -> Outcome {
    let runtime = devices::runtime(Watched::dry(devices::best()?));
    for tokens in [1, 4, 5] {
        let case =
            Case::random(Spec::new(32, 8, 8, DType::F16), Mask::causal(), &[(tokens, 8192)], 2)?;
        assert_eq!(workgroups(&runtime, &case)?, 256);
    }
    Ok(())
}

pub fn a_value_reaches_just_the_rows_that_see_it() -> Outcome {
    visibility::a_value_reaches_just_the_rows_that_see_it(&devices::runtime(devices::best()?))
}

pub fn a_repeated_entry_of_a_key_list_counts_once() -> Outcome {
    visibility::a_repeated_entry_of_a_key_list_counts_once(&devices::runtime(devices::best()?))
}

/// The tiles between them are skipped, from one that starts before key 0 to the last.
pub fn distant_ranges_are_all_found() -> Outcome {
    let spec = Spec::new(2, 1, 8, DType::F32).with_key_ranges(3);
    let mut case = Case::random(spec, Mask::full(), &[(1, 9000), (20, 9000)], 3)?;
    case.sequences.iter_mut().for_each(|sequence| sequence.k_offset = 13);
    let ranges =
        |token: i32| [70 * token, 3000 + 51 * token, 8999 - 128 * token].map(|at| [at, at + 1]);
    let bounds = Vec::from_iter((0..21).flat_map(ranges).flatten());
    case.key_ranges = Some(HostTensor::from_i32(&[21, 3, 2], &bounds)?);
    verify(case, &devices::runtime(devices::best()?))
}

pub fn no_entry_of_a_key_list_wraps_into_the_sequence() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    // The larger group takes the prefill kernel.
    for group in [2, 9] {
        let spec = Spec::new(group, 1, 8, DType::F32).paged(4).with_key_lists(8, 4);
        let mut case = Case::random(spec, Mask::causal(), &[(2, 30)], 4)?;
        let entries = [i32::MIN, -1, 1 << 30, i32::MAX, 8, 7, 0, (1 << 30) + 1].repeat(2);
        case.key_indices = Some(HostTensor::from_i32(&[2, 1, 8], &entries)?);
        verify(case, &runtime)?;
    }
    Ok(())
}

pub fn an_invariant_prompt_has_the_same_bits_in_any_cut_across_splits() -> Outcome {
    let spec = Spec::new(2, 1, 8, DType::F32).paged(16).with_invariant();
    let mut case = Case::random(spec, Mask::sliding_window(300), &[(40, 2070)], 5)?;
    case.check = Some(Check::Cuts);
    verify(case, &devices::runtime(devices::best()?))
}
