//! A key that a row does not see never touches it, whatever its K and V hold and whatever hides it.

use fastrand::Rng;
use heedful::{Backend, DType, Error, Result, Runtime};

use super::require;
use crate::{
    Case, HostTensor, Results, case::Address, compare_lse, compare_out, visibility::own_key,
};

const NAN: Option<f32> = Some(f32::NAN);
const INFINITY: Option<f32> = Some(f32::INFINITY);

/// Spoils a key of each sequence that some of its queries see by position. The rows that do not
/// see it must give what they gave before.
pub(super) fn check<D: Backend>(case: &Case, runtime: &Runtime<D>, before: &Results) -> Result<()> {
    let (mut rng, spec) = (Rng::with_seed(case.shape().keys as u64), case.spec()?);
    // Causality hides a query's own key from those before it. Other rules may hide any key.
    let rounds = [(true, [[None, INFINITY], [NAN, NAN]]), (false, [[None, NAN], [INFINITY; 2]])];
    for (is_own, contents) in rounds {
        let keys = draw_keys(case, is_own, &mut rng);
        let marked = spoilt(case, &keys, [NAN; 2]).reference()?;
        let rows = marked.out.chunks(spec.v_head_dim).map(|row| row.iter().any(|x| x.is_nan()));
        let sees = Vec::from_iter(rows);
        for [k, v] in contents {
            let after = spoilt(case, &keys, [k, v]).run(runtime)?;
            let unseeing = |tensor: &HostTensor, len: usize| {
                let values = tensor.to_f32().into_iter().enumerate();
                Vec::from_iter(values.map(|(index, x)| if sees[index / len] { 0.0 } else { x }))
            };
            let wide = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f64::from));
            let [out, old_out] = [&after, before].map(|it| unseeing(&it.out, spec.v_head_dim));
            let [lse, old_lse] = [&after, before].map(|it| unseeing(&it.lse, 1));
            let out = compare_out(spec.dtype, &out, &wide(old_out));
            let lse = compare_lse(spec.dtype, &lse, &wide(old_lse));
            require(after.named(), [Some(out), Some(lse)]).map_err(|why| {
                let v = v.unwrap_or_default();
                Error::SelfCheck(format!("{why}, with {v} in a key that this row does not see"))
            })?;
        }
    }
    Ok(())
}

/// Every head of one key of each sequence.
fn draw_keys(case: &Case, is_own: bool, rng: &mut Rng) -> Vec<Address> {
    let ([_, _, heads], mut addresses) = (case.extent(&case.k), Vec::new());
    for placed in case.placed() {
        let (seen, queries) = (case.seen_keys(placed), placed.sequence.query_len);
        let Some(keys) = rng.choice(&seen) else { continue };
        let own = own_key(placed.sequence, rng.usize(queries / 2..queries));
        let is_seen = seen.iter().any(|keys| keys.contains(&own));
        let key = if is_own && is_seen { own } else { rng.usize(keys.clone()) };
        addresses.extend((0..heads).map(|head| case.address(placed, key, head)));
    }
    addresses
}

/// The case with K, V or both holding these values at `keys`, as far as their formats can.
fn spoilt(case: &Case, keys: &[Address], contents: [Option<f32>; 2]) -> Case {
    let mut spoilt = case.clone();
    let Case { k, v, k_scales, v_scales, .. } = &mut spoilt;
    let targets = [(k, k_scales), (v, v_scales)].into_iter().zip(case.sides()).zip(contents);
    for (((elements, scales), side), value) in targets {
        let Some(value) = value else { continue };
        let own_scales = scales.as_mut().filter(|it| case.extent(it) == case.extent(side.elements));
        let tensor = own_scales.unwrap_or(elements);
        let (pattern, step) = match side.format.block_bytes() {
            // A block starts with its scale.
            Some(bytes) => (DType::F16.encode_all(&[value]), bytes),
            None if tensor.dtype() == DType::I8 => continue,
            None => (tensor.dtype().encode_all(&[value]), tensor.dtype().size()),
        };
        for &address in keys {
            let row = case.row_at(tensor, address);
            let elements = tensor.row_mut(row).chunks_mut(step);
            elements.for_each(|element| element[..pattern.len()].copy_from_slice(&pattern));
        }
    }
    spoilt
}
