//! Appending: each slot gets its token, rounded or quantized, and nothing else is touched.

mod expected;
mod values;

use fastrand::Rng;
use heedful::{
    AppendPlan, AppendTensors, Attention, Backend, Error, KvFormat, Result, Runtime, Spec,
};

use crate::{
    Case, HostTensor, Staging,
    case::{Address, Side},
    staging::{Guarded, Image, Place, ROOMY_TOKENS, far_pages, stage_cache, stage_in_order},
};

/// One step's appends.
struct Appends<'a, D: Backend> {
    case: &'a Case,
    spec: Spec,
    device: &'a D,
    plan: AppendPlan<D>,
    /// Each token that is not skipped, with its page and its index in the page.
    written: Vec<(usize, [usize; 2])>,
}

pub(super) fn check<D: Backend>(case: &Case, runtime: &Runtime<D>) -> Result<()> {
    let (spec, tokens) = (case.spec()?, case.q.shape()[0]);
    let mut rng = Rng::with_seed(tokens as u64);
    let [pages, page_size, _] = case.extent(&case.k);
    let slots = draw_slots(tokens, pages * page_size, &mut rng);
    let kept = slots.iter().enumerate().filter(|&(_, &slot)| slot >= 0);
    let written = kept.map(|(token, &s)| (token, [s as usize / page_size, s as usize % page_size]));

    let skipped_slots = (far_pages(case) * page_size) as i64;
    let moved = slots.iter().map(|&slot| if slot < 0 { slot } else { slot + skipped_slots });
    let attention = Attention::new(runtime, spec)?;
    let mut plan = attention.plan_append(&vec![-1; tokens.max(ROOMY_TOKENS)])?;
    plan.refill(&moved.collect::<Vec<_>>())?;

    let appends =
        Appends { case, spec, device: runtime.device(), plan, written: written.collect() };
    // The second layer has other tokens, memory and scales.
    for factor in [1.0, 0.5] {
        for (side, format) in case.sides().into_iter().zip([spec.k_format, spec.v_format]) {
            // Bytes are compared exactly, and only a power of two divides exactly.
            let is_exact = format == KvFormat::Elements || expected::is_power_of_two(side.scale);
            let scale = factor * if is_exact { side.scale } else { 1.0 };
            appends.check_side(Side { format, scale, ..side }, &mut rng)?;
        }
    }
    Ok(())
}

impl<D: Backend> Appends<'_, D> {
    fn check_side(&self, side: Side<'_>, rng: &mut Rng) -> Result<()> {
        let (Self { case, spec, device, .. }, is_k) = (self, side.name == "k");
        let dim = if is_k { spec.head_dim } else { spec.v_head_dim };
        let new = values::draw(spec.dtype, [case.q.shape()[0], spec.kv_heads, dim], side, rng)?;
        let staged_new = Guarded::new(*device, stage_new(case, &new)?)?;
        let stage = |tensor| Guarded::new(*device, stage_cache(case, tensor)?);
        let mut cache = stage(side.elements)?;
        let old_scales = side
            .scales
            .map(|like| values::draw_scales(like, case.shares_scales(like), side, rng))
            .transpose()?;
        let mut scales = old_scales.as_ref().map(stage).transpose()?;

        let mut tensors =
            AppendTensors::new(staged_new.view()?, cache.view_mut()?).scale(side.scale);
        if let Some(scales) = &mut scales {
            tensors = tensors.scales(scales.view_mut()?);
        }
        let (keys, values) = if is_k { (Some(tensors), None) } else { (None, Some(tensors)) };
        self.plan.write(keys, values)?;

        let stored = self.written_rows(&format!("{}_cache", side.name), &cache)?;
        let used_scales =
            old_scales.zip(scales).map(|(old, scales)| self.used_scales(side, &new, &old, &scales));
        let used_scales = used_scales.transpose()?;
        for (row, (token, [page, index, head])) in self.rows(spec.kv_heads).enumerate() {
            let values: Vec<_> = new.values(token * spec.kv_heads + head).collect();
            let scales = used_scales.as_ref().map(|scales| &scales[row][..]);
            expected::check_row(side, &values, scales, stored.row(row)).map_err(|why| {
                Error::SelfCheck(format!("{why} (page {page}, index {index}, head {head})"))
            })?;
        }
        Ok(())
    }

    /// The scales of each row that was written. Those for each token are checked, and others must
    /// be as they were.
    fn used_scales(
        &self,
        side: Side<'_>,
        new: &HostTensor,
        old: &HostTensor,
        target: &Guarded<D>,
    ) -> Result<Vec<Vec<f32>>> {
        let (case, kv_heads, name) =
            (self.case, self.spec.kv_heads, format!("{}_scales", side.name));
        let [pages, page_size, heads] = case.extent(old);
        if [pages, page_size] != case.extent(side.elements)[..2] {
            target.download(self.device, &name, std::iter::empty(), &[0])?;
            let given = |(_, address)| old.values(case.row_at(old, address)).collect();
            return Ok(self.rows(kv_heads).map(given).collect());
        }
        let (computed, sharing) = (self.written_rows(&name, target)?, kv_heads / heads);
        let mut used = Vec::new();
        for (row, (token, [page, index, head])) in self.rows(heads).enumerate() {
            let scales: Vec<_> = computed.values(row).collect();
            let new_rows = (token * kv_heads + head..).take(sharing);
            let new_rows: Vec<Vec<_>> = new_rows.map(|row| new.values(row).collect()).collect();
            expected::check_scales(side, &new_rows, &scales).map_err(|why| {
                Error::SelfCheck(format!("{why} (page {page}, index {index}, head {head})"))
            })?;
            used.extend(std::iter::repeat_n(scales, sharing));
        }
        Ok(used)
    }

    /// The token and the address of each row that is written, in a tensor of `heads` heads.
    fn rows(&self, heads: usize) -> impl Iterator<Item = (usize, Address)> {
        self.written.iter().flat_map(move |&(token, [page, index])| {
            (0..heads).map(move |head| (token, [page, index, head]))
        })
    }

    fn written_rows(&self, name: &str, target: &Guarded<D>) -> Result<HostTensor> {
        let [_, _, heads, len] = target.place.shape;
        let rows = self.rows(heads).map(|(_, address)| address);
        target.download(self.device, name, rows, &[self.written.len() * heads, len])
    }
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

/// A padded case gets its new tokens in two rows, if they divide.
fn stage_new(case: &Case, new: &HostTensor) -> Result<(Place, Image)> {
    let [tokens, heads] = [0, 1].map(|axis| new.shape()[axis]);
    let padded = [Staging::PaddedLeft, Staging::PaddedRight, Staging::Scattered];
    let in_rows = padded.iter().any(|staging| case.staging.contains(staging));
    let rows = if in_rows && tokens.is_multiple_of(2) { 2 } else { 1 };
    stage_in_order(new, [rows, tokens / rows, heads], &case.staging)
}
