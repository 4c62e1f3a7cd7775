//! A key that a row does not see never touches it, and a key that is listed twice counts once.

use heedful::{Cpu, DType, Mask, Result, Runtime, Spec};
use heedful_conformance::{Case, HostTensor};

const HEAD: usize = 40;

/// Runs `case` with `poison` in V at `key`, and gives whether each token has kept its bits. Those
/// that have not must show it.
fn untouched(runtime: &Runtime<Cpu>, case: &Case, key: usize, poison: f32) -> Result<Vec<bool>> {
    let (mut poisoned, values) = (case.clone(), case.v.to_f32());
    let value = |index: usize| if index / HEAD == key { poison } else { values[index] };
    poisoned.v = HostTensor::from_fn(case.v.dtype(), case.v.shape(), value)?;
    let [clean, dirty] = [case.run(runtime)?.out.to_f32(), poisoned.run(runtime)?.out.to_f32()];
    let token_len = clean.len() / case.q.shape()[0];
    let tokens = clean.chunks(token_len).zip(dirty.chunks(token_len));
    Ok(Vec::from_iter(tokens.map(|(clean, dirty)| {
        assert!(clean == dirty || dirty.iter().all(|x| !x.is_finite()));
        clean == dirty
    })))
}

pub fn a_hidden_value_changes_no_bit(runtime: &Runtime<Cpu>, dtype: DType) -> Result<()> {
    // Each kernel, with and without splits.
    for (tokens, keys) in [(3, 3), (4, 30), (9, 300), (40, 40), (40, 700)] {
        let case =
            Case::random(Spec::new(2, 1, HEAD, dtype), Mask::causal(), &[(tokens, keys)], 6)?;
        for (seen_by, poison) in [(1, f32::NAN), (2, f32::INFINITY)] {
            let kept = untouched(runtime, &case, keys - seen_by, poison)?;
            let expected = Vec::from_iter((0..tokens).map(|token| token < tokens - seen_by));
            assert_eq!(kept, expected, "{tokens} tokens on {keys} keys");
        }
    }
    Ok(())
}

pub fn a_repeated_entry_counts_once(runtime: &Runtime<Cpu>) -> Result<()> {
    for (heads, entries, index_block) in [(2, 4, 1), (4, 3000, 1), (20, 50, 3), (70, 300, 2)] {
        let spec = Spec::new(heads, 1, 64, DType::F16).with_key_lists(entries, index_block);
        for spec in [spec, spec.with_invariant()] {
            let mut case = Case::random(spec, Mask::full(), &[(1, 4000)], 7)?;
            // The second half repeats the first, and so lies in other splits than what it repeats.
            let mut run = |entry: &dyn Fn(usize) -> f32| {
                case.key_indices = Some(HostTensor::from_fn(DType::I32, &[1, 1, entries], entry)?);
                case.run(runtime)
            };
            let entry = |place: usize| (place % (entries / 2) * 7 % 1999) as f32;
            let distinct = run(&|place| if place < entries / 2 { entry(place) } else { -1.0 })?;
            assert!(run(&entry)? == distinct, "{spec:?}");
        }
    }
    Ok(())
}
