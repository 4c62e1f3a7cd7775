//! Where a case's keys and values lie, and what their stored elements stand for.

use fastrand::Rng;
use heedful::{DType, KvFormat, KvLayout, Result, Spec};

use super::Placed;
use crate::{Case, HostTensor, blocks, host_tensor::in_order};

/// A page, an index in it and a KV head. Without a cache, all keys are in page 0.
pub(crate) type Address = [usize; 3];

/// K or V.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    /// `"k"` or `"v"`.
    pub name: &'static str,
    pub elements: &'a HostTensor,
    pub format: KvFormat,
    pub scales: Option<&'a HostTensor>,
    /// `k_scale` or `v_scale`.
    pub scale: f32,
}

impl Case {
    pub(crate) fn sides(&self) -> [Side<'_>; 2] {
        let side =
            |name, elements, format, scales, scale| Side { name, elements, format, scales, scale };
        [
            side("k", &self.k, self.k_format, self.k_scales.as_ref(), self.k_scale),
            side("v", &self.v, self.v_format, self.v_scales.as_ref(), self.v_scale),
        ]
    }

    /// The sizes of an [`Address`]'s axes in K, in V or in their scales.
    pub(crate) fn extent(&self, tensor: &HostTensor) -> Address {
        match (self.paged, tensor.shape()) {
            (Some(KvLayout::HeadMajor), shape) => [shape[0], shape[2], shape[1]],
            (Some(_), shape) => [shape[0], shape[1], shape[2]],
            (None, shape) => [1, shape[0], shape[1]],
        }
    }

    /// Where a key lies. The case is checked, and the key has a page.
    pub(crate) fn address(&self, placed: Placed<'_>, key: usize, kv_head: usize) -> Address {
        if self.paged.is_none() {
            return [0, placed.first_key + key, kv_head];
        }
        let [_, page_size, _] = self.extent(&self.k);
        [placed.sequence.pages[key / page_size] as usize, key % page_size, kv_head]
    }

    /// Which row of K, of V or of their scales holds an address. Axes of size 1 are broadcast.
    pub(crate) fn row_at(&self, tensor: &HostTensor, address: Address) -> usize {
        let extent @ [_, page_size, heads] = self.extent(tensor);
        let [page, index, head] = std::array::from_fn(|axis| address[axis].min(extent[axis] - 1));
        match self.paged {
            Some(KvLayout::HeadMajor) => (page * heads + head) * page_size + index,
            _ => (page * page_size + index) * heads + head,
        }
    }

    /// Whether all tokens have the same `scales`, as with a checkpoint's calibrated ones.
    pub(crate) fn shares_scales(&self, scales: &HostTensor) -> bool {
        self.extent(scales)[..2] == [1, 1]
    }

    /// Gives each key a copy of shared scales of which one is 0 or not finite. Attention refuses
    /// such shared scales, but the files that Heedful has written may hold them.
    pub(crate) fn spread_void_scales(&mut self) -> Result<()> {
        let spread = |scales: &Option<HostTensor>| {
            let Some(scales) = scales else { return Ok(None) };
            let is_void = |scale: &f32| *scale == 0.0 || !scale.is_finite();
            if !self.shares_scales(scales) || !scales.to_f32().iter().any(is_void) {
                return Ok(Some(scales.clone()));
            }
            let shape = [&self.k.shape()[..self.k.shape().len() - 1], &[scales.row_len()]].concat();
            let mut spread = HostTensor::poison(DType::F32, &shape)?;
            for address in in_order(self.extent(&self.k)) {
                let (from, to) = (self.row_at(scales, address), self.row_at(&spread, address));
                spread.row_mut(to).copy_from_slice(scales.row(from));
            }
            Result::<_>::Ok(Some(spread))
        };
        (self.k_scales, self.v_scales) = (spread(&self.k_scales)?, spread(&self.v_scales)?);
        Ok(())
    }

    /// Appends the exact values of one head of one key, before `k_scale` or `v_scale`.
    pub(crate) fn decode(&self, side: Side<'_>, address: Address, values: &mut Vec<f64>) {
        let (row, first) = (self.row_at(side.elements, address), values.len());
        match side.format.block_bytes() {
            Some(_) => values.extend(blocks::decode(side.format, side.elements.row(row))),
            None => values.extend(side.elements.values(row).map(f64::from)),
        }
        let Some(scales) = side.scales else { return };
        let group_len = side.elements.row_len() / scales.row_len();
        let groups = values[first..].chunks_mut(group_len);
        for (group, scale) in groups.zip(scales.values(self.row_at(scales, address))) {
            group.iter_mut().for_each(|value| *value *= f64::from(scale));
        }
    }

    /// Turns a token-major case of [`unquantized`]`(spec)` into one of `spec`.
    ///
    /// Scales are broadcast along each axis of an [`Address`] that `shared` marks. Each block or
    /// group gets a gain of its own, so that taking a neighbour's scale shows in any type.
    pub(crate) fn quantize(&mut self, spec: &Spec, shared: [bool; 3], rng: &mut Rng) -> Result<()> {
        let mut side = |values: &HostTensor, format, dtype| match format {
            KvFormat::Elements => Ok((values.clone(), None)),
            KvFormat::Scaled { groups } => self.to_scaled(values, dtype, (groups, shared), rng),
            _ => to_blocks(values, format, rng).map(|blocks| (blocks, None)),
        };
        let k = side(&self.k, spec.k_format, spec.k_dtype)?;
        let v = side(&self.v, spec.v_format, spec.v_dtype)?;
        ((self.k, self.k_scales), (self.v, self.v_scales)) = (k, v);
        (self.k_format, self.v_format) = (spec.k_format, spec.v_format);
        Ok(())
    }

    /// The elements, and their scales.
    fn to_scaled(
        &self,
        values: &HostTensor,
        dtype: DType,
        (groups, shared): (usize, [bool; 3]),
        rng: &mut Rng,
    ) -> Result<(HostTensor, Option<HostTensor>)> {
        let extent @ [_, page_size, heads] = self.extent(values);
        let sizes = (0..3).map(|axis| if shared[axis] { 1 } else { extent[axis] });
        let shape: Vec<_> = sizes.skip(usize::from(self.paged.is_none())).chain([groups]).collect();
        let like = HostTensor::poison(DType::F32, &shape)?;
        let (all, group_len) = (values.to_f32(), values.row_len() / groups);
        let scale_of = |group: usize| {
            let row = group / groups;
            let address = [row / heads / page_size, row / heads % page_size, row % heads];
            self.row_at(&like, address) * groups + group % groups
        };
        let scale_of: Vec<_> = (0..all.len() / group_len).map(scale_of).collect();
        let mut scales = vec![0f32; like.rows() * groups];
        for (group, &at) in all.chunks(group_len).zip(&scale_of) {
            scales[at] = scales[at].max(blocks::largest_magnitude(group) / dtype.largest());
        }
        if self.shares_scales(&like) {
            scales.iter_mut().filter(|scale| **scale == 0.0).for_each(|scale| *scale = 1.0);
        }
        let elements = HostTensor::from_fn(dtype, values.shape(), |i| match all[i] {
            0.0 => 0.0,
            value => value / scales[scale_of[i / group_len]],
        })?;
        Ok((elements, Some(HostTensor::from_fn(DType::F32, &shape, |i| scales[i] * gain(rng))?)))
    }
}

fn to_blocks(values: &HostTensor, format: KvFormat, rng: &mut Rng) -> Result<HostTensor> {
    let (mut all, mut shape) = (values.to_f32(), values.shape().to_vec());
    for block in all.chunks_mut(KvFormat::BLOCK_LEN) {
        let gain = gain(rng);
        block.iter_mut().for_each(|value| *value *= gain);
    }
    shape[values.shape().len() - 1] = format.stored_len(values.row_len());
    HostTensor::from_bytes(DType::U8, &shape, blocks::encode(format, &all))
}

fn gain(rng: &mut Rng) -> f32 {
    0.5 + rng.f32()
}

/// `spec` with f32 in place of each quantized format.
pub(crate) fn unquantized(mut spec: Spec) -> Spec {
    for (format, dtype) in
        [(&mut spec.k_format, &mut spec.k_dtype), (&mut spec.v_format, &mut spec.v_dtype)]
    {
        if std::mem::take(format) != KvFormat::Elements {
            *dtype = DType::F32;
        }
    }
    spec
}
