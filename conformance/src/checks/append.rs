//! Appending: each slot gets its token, rounded and saturated, and nothing else is touched.

use fastrand::Rng;
use heedful::{AppendPlan, Attention, Backend, DType, Error, Result, Runtime, Tensor, TensorMut};

use crate::{
    Case, HostTensor, Staging,
    host_tensor::{POISON, unit_uniform},
    staging::{Image, Place, ROOMY_TOKENS, cache_place, store_cache},
};

/// The edges of the 8-bit types: their largest values, ties, subnormals, and what lies beyond.
const EDGES: [f32; 14] = [
    448.0,
    464.0,
    480.0,
    57344.0,
    61440.0,
    1e30,
    f32::INFINITY,
    f32::NAN,
    0.0,
    1.0625,
    1.1875,
    1.125,
    3.0 / 1024.0,
    3.0 / 131_072.0,
];

type Write<D> = for<'a> fn(
    &'a AppendPlan<D>,
    Tensor<'a, <D as heedful::Device>::Memory>,
    TensorMut<'a, <D as heedful::Device>::Memory>,
    f32,
) -> Result<()>;

pub(super) fn check<D: Backend>(case: &Case, runtime: &Runtime<D>) -> Result<()> {
    let (spec, device, tokens) = (case.spec()?, runtime.device(), case.q.shape()[0]);
    let mut rng = Rng::with_seed(tokens as u64);
    let [pages, page_size, heads, _] = cache_place(case, &case.k).shape;
    let slots = draw_slots(tokens, pages * page_size, &mut rng);
    let mut plan =
        Attention::new(runtime, spec)?.plan_append(&vec![-1; tokens.max(ROOMY_TOKENS)])?;
    plan.refill(&slots)?;

    // Each row that is written: its index among the new rows, and in the cache.
    let kept = slots.iter().enumerate().filter_map(|(token, &s)| Some((token, s.try_into().ok()?)));
    let written: Vec<(usize, [usize; 3])> = kept
        .flat_map(|(token, slot): (usize, usize)| {
            (0..heads).map(move |h| (token * heads + h, [slot / page_size, slot % page_size, h]))
        })
        .collect();

    let sides: [(_, _, _, Write<D>); 2] = [
        ("k_cache", &case.k, case.k_scale, AppendPlan::write_keys),
        ("v_cache", &case.v, case.v_scale, AppendPlan::write_values),
    ];
    for (name, cache, scale, write) in sides {
        let place = cache_place(case, cache);
        let mut before = Image::new([&place], POISON, &case.staging)?;
        store_cache(&mut before, &place, case, cache);
        let dim = place.shape[3];
        let new = HostTensor::from_fn(spec.dtype, &[tokens, heads, dim], |_| {
            draw_value(&mut rng) * scale
        })?;
        let (new_place, new_image) = stage_new(case, &new)?;
        let (new_buffer, mut buffer) = (new_image.upload(device)?, before.upload(device)?);
        write(&plan, new_place.tensor(&*new_buffer)?, place.tensor_mut(&mut *buffer)?, scale)?;

        let indices = written.iter().map(|&(_, index)| index);
        let stored = before.written_rows(device, &buffer, (name, &place), indices)?;
        let (stored, new) = (cache.dtype().decode_all(&stored), new.to_f32());
        for (&(row, [page, offset, head]), stored) in written.iter().zip(stored.chunks(dim)) {
            for (&value, &stored) in new[row * dim..].iter().zip(stored) {
                if !is_rounding_of(stored, value, scale, cache.dtype()) {
                    let wanted = cache.dtype().decode(cache.dtype().encode(value / scale));
                    return Err(Error::SelfCheck(format!(
                        "{value:?} at a scale of {scale:?} is stored in {name} as {stored:?}, but \
                         should be {wanted:?} (page {page}, index {offset}, head {head})"
                    )));
                }
            }
        }
    }
    Ok(())
}

/// Distinct slots, with the cache's last among them, and about one token in five skipped.
fn draw_slots(tokens: usize, held: usize, rng: &mut Rng) -> Vec<i64> {
    let mut free: Vec<_> = (0..held as i64).collect();
    rng.shuffle(&mut free[..held.saturating_sub(1)]);
    let mut slot = || match rng.u8(..10) {
        0 => -1,
        1 => i64::MIN,
        _ => free.pop().unwrap_or(-1),
    };
    (0..tokens).map(|_| slot()).collect()
}

fn draw_value(rng: &mut Rng) -> f32 {
    let sign = if rng.bool() { 1.0 } else { -1.0 };
    match rng.u8(..4) {
        0 => sign * EDGES[rng.usize(..EDGES.len())],
        _ => unit_uniform(rng) * 2f32.powi(rng.i32(-8..10)),
    }
}

/// A padded case gets its new tokens in two rows, if they divide.
fn stage_new(case: &Case, new: &HostTensor) -> Result<(Place, Image)> {
    let [tokens, heads, dim] = [0, 1, 2].map(|axis| new.shape()[axis]);
    let padded = [Staging::PaddedLeft, Staging::PaddedRight, Staging::Scattered];
    let in_rows = padded.iter().any(|staging| case.staging.contains(staging));
    let rows = if in_rows && tokens.is_multiple_of(2) { 2 } else { 1 };
    let place = Place::of_tokens(new.dtype(), [rows, tokens / rows, heads, dim], &case.staging);
    let mut image = Image::new([&place], POISON, &case.staging)?;
    image.store_in_order(&place, new);
    Ok((place, image))
}

/// A kernel may multiply by the scale's reciprocal, which is exact only for a power of two.
fn is_rounding_of(stored: f32, value: f32, scale: f32, dtype: DType) -> bool {
    let is_power_of_two = scale.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1;
    let slack = if is_power_of_two { 0.0 } else { 4.0 * f32::EPSILON };
    let [a, b] = [1.0 - slack, 1.0 + slack].map(|f| dtype.decode(dtype.encode(value / scale * f)));
    (a.min(b)..=a.max(b)).contains(&stored) || (value.is_nan() && stored.is_nan())
}
