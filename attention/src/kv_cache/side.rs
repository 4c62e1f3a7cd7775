//! The keys of a cache, or its values, with their scales.

use crate::{
    AppendTensors, Backend, DType, DeviceTensor, Inputs, Result, Spec, Strided, Tensor, copy_pages,
    error::ensure, inputs::check_divisor, limits::page_size, stored::Stored,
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
    scales: Scales<D>,
    kv_heads: usize,
    layout: KvLayout,
}

#[derive(Debug)]
enum Scales<D: Backend> {
    None,
    /// In the cache's layout. Appends compute them.
    ForEachToken(DeviceTensor<D>),
    /// `[1, 1, kv_heads, groups]`.
    Calibrated(DeviceTensor<D>),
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
        let scales = scales.map_or(Scales::None, Scales::ForEachToken);
        Ok(Self { stored, tensor, scale: None, scales, kv_heads, layout })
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
        self.scales = Scales::Calibrated(scales);
        Ok(())
    }

    pub fn appending<'a>(
        &'a mut self,
        new: Tensor<'a, D::Memory>,
    ) -> Result<AppendTensors<'a, D::Memory>> {
        let cache = self.layout.as_token_major(self.tensor.view_mut())?;
        let tensors =
            self.scale.into_iter().fold(AppendTensors::new(new, cache), |x, s| x.scale(s));
        Ok(match &mut self.scales {
            Scales::None => tensors,
            Scales::ForEachToken(scales) => {
                tensors.scales(self.layout.as_token_major(scales.view_mut())?)
            }
            Scales::Calibrated(scales) => tensors.given_scales(scales.view()),
        })
    }

    pub fn copy_pages(&mut self, device: &D, copies: &[(usize, usize)]) -> Result<()> {
        copy_pages(device, self.tensor.view_mut(), copies)?;
        if let Scales::ForEachToken(scales) = &mut self.scales {
            copy_pages(device, scales.view_mut(), copies)?;
        }
        Ok(())
    }

    /// As much of each head as `part` has: all of it, unless that is a latent V.
    pub fn view(&self, part: Stored) -> Result<Tensor<'_, D::Memory>> {
        self.layout.as_token_major(self.tensor.view())?.narrow(LAST_AXIS, 0..part.stored_len())
    }

    /// The scales of [`view`](Self::view).
    pub fn scales_view(&self, part: Stored) -> Result<Option<Tensor<'_, D::Memory>>> {
        let scales = match &self.scales {
            Scales::None => return Ok(None),
            Scales::ForEachToken(scales) => self.layout.as_token_major(scales.view())?,
            Scales::Calibrated(scales) => scales.view(),
        };
        part.groups().map(|groups| scales.narrow(LAST_AXIS, 0..groups)).transpose()
    }

    pub fn scales(&self) -> Option<&DeviceTensor<D>> {
        match &self.scales {
            Scales::None => None,
            Scales::ForEachToken(scales) | Scales::Calibrated(scales) => Some(scales),
        }
    }

    pub fn bytes(&self) -> usize {
        self.tensor.byte_len() + self.scales().map_or(0, DeviceTensor::byte_len)
    }
}

/// `inputs` with `k` for K, and as much of `v` for V as `v_stored` has.
pub(crate) fn fill<'a, D: Backend>(
    inputs: Inputs<'a, D::Memory>,
    k: &'a Side<D>,
    v: &'a Side<D>,
    v_stored: Stored,
) -> Result<Inputs<'a, D::Memory>> {
    let mut inputs = inputs.with_kv(k.view(k.stored)?, v.view(v_stored)?);
    inputs = k.scale.map_or(inputs, |scale| inputs.k_scale(scale));
    inputs = v.scale.map_or(inputs, |scale| inputs.v_scale(scale));
    inputs = inputs.k_format(k.stored.format).v_format(v_stored.format);
    inputs = k.scales_view(k.stored)?.map_or(inputs, |scales| inputs.k_scales(scales));
    Ok(v.scales_view(v_stored)?.map_or(inputs, |scales| inputs.v_scales(scales)))
}
