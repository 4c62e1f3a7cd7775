//! The keys of a cache, or its values, with their scales.

use crate::{
    AppendTensors, Backend, DType, DeviceTensor, Result, Spec, Strided, Tensor, copy_pages,
    error::ensure,
    inputs::{StoredInput, check_divisor},
    limits::page_size,
    stored::Stored,
};

/// The order of a page's elements in memory. Results do not depend on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KvLayout {
    /// `[pages, page_size, kv_heads, dim]`, also called NHD.
    #[default]
    TokenMajor,
    /// `[pages, kv_heads, page_size, dim]`, also called HND.
    HeadMajor,
}

impl KvLayout {
    /// Views a cache that is stored in this layout as `[pages, page_size, kv_heads, dim]`.
    pub fn as_token_major<V>(self, cache: Strided<V>) -> Result<Strided<V>> {
        match self {
            Self::TokenMajor => Ok(cache),
            Self::HeadMajor => cache.transpose(1, 2),
        }
    }
}

/// The axis of a head's elements, or of its scales.
const LAST_AXIS: usize = 3;

#[derive(Debug)]
pub(crate) struct Side<D: Backend> {
    pub stored: Stored,
    pub tensor: DeviceTensor<D>,
    pub scale: Option<f32>,
    /// In the cache's layout, for appends to compute. If calibrated, `[1, 1, kv_heads, groups]`.
    pub scales: Option<DeviceTensor<D>>,
    is_calibrated: bool,
    kv_heads: usize,
    layout: KvLayout,
}

impl<D: Backend> Side<D> {
    pub fn new(
        device: &D,
        spec: &Spec,
        stored: Stored,
        pages: usize,
        layout: KvLayout,
    ) -> Result<Self> {
        let (page_size, kv_heads) = (page_size(spec)?, spec.kv_heads);
        let zeros = |dtype, dim| {
            let shape = match layout {
                KvLayout::TokenMajor => [pages, page_size, kv_heads, dim],
                KvLayout::HeadMajor => [pages, kv_heads, page_size, dim],
            };
            DeviceTensor::zeros(device, dtype, &shape)
        };
        let tensor = zeros(stored.dtype, stored.stored_len())?;
        let scales = stored.groups().map(|groups| zeros(DType::F32, groups)).transpose()?;
        Ok(Self { stored, tensor, scale: None, scales, is_calibrated: false, kv_heads, layout })
    }

    pub fn calibrate(&mut self, device: &D, scales: &[f32]) -> Result<()> {
        let (names, kv_heads, format) = (self.stored.names, self.kv_heads, self.stored.format);
        let (name, groups) = (names.scales, self.stored.groups().unwrap_or(0));
        ensure!(groups > 0, "{name} is given, but the spec's {} is {format}", names.format);
        ensure!(
            scales.len() == kv_heads * groups,
            "{name} has {} scales, but must be [kv_heads = {kv_heads}, groups = {groups}]",
            scales.len()
        );
        for (index, &scale) in scales.iter().enumerate() {
            check_divisor(&format!("{name}[{}][{}]", index / groups, index % groups), scale)?;
        }
        let scales = DeviceTensor::from_f32(device, DType::F32, &[1, 1, kv_heads, groups], scales)?;
        (self.scales, self.is_calibrated) = (Some(scales), true);
        Ok(())
    }

    pub fn appending<'a>(
        &'a mut self,
        new: Tensor<'a, D::Memory>,
    ) -> Result<AppendTensors<'a, D::Memory>> {
        let cache = self.layout.as_token_major(self.tensor.view_mut())?;
        let tensors =
            self.scale.into_iter().fold(AppendTensors::new(new, cache), |x, s| x.scale(s));
        Ok(match (&mut self.scales, self.is_calibrated) {
            (None, _) => tensors,
            (Some(scales), true) => tensors.given_scales(scales.view()),
            (Some(scales), false) => tensors.scales(self.layout.as_token_major(scales.view_mut())?),
        })
    }

    pub fn copy_pages(&mut self, device: &D, copies: &[(usize, usize)]) -> Result<()> {
        copy_pages(device, self.tensor.view_mut(), copies)?;
        if let Some(scales) = self.scales.as_mut().filter(|_| !self.is_calibrated) {
            copy_pages(device, scales.view_mut(), copies)?;
        }
        Ok(())
    }

    /// As much of each head as `part` has: all of it, unless that is a latent V.
    pub fn input(&self, part: Stored) -> Result<StoredInput<Tensor<'_, D::Memory>>> {
        let start_of = |layout: KvLayout, tensor, len| {
            layout.as_token_major(DeviceTensor::<D>::view(tensor))?.narrow(LAST_AXIS, 0..len)
        };
        let tensor = start_of(self.layout, &self.tensor, part.stored_len())?;
        let layout = if self.is_calibrated { KvLayout::TokenMajor } else { self.layout };
        let scales = self.scales.as_ref().zip(part.groups());
        let scales = scales.map(|(scales, groups)| start_of(layout, scales, groups)).transpose()?;
        Ok(StoredInput { tensor, scale: self.scale, scales, format: Some(part.format) })
    }

    pub fn bytes(&self) -> usize {
        self.tensor.byte_len() + self.scales.as_ref().map_or(0, DeviceTensor::byte_len)
    }
}
