//! One layer's arrays and numbers, and the spec that they imply.

use heedful::{Inputs, Spec, Tensor};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    array::{ArrayMemory, Format, Input, Location, last_axes, tokens_first},
    error::{Result, require},
    step::Room,
};

/// Python's `heedful._call.Call`.
#[derive(FromPyObject)]
pub struct Arguments<'py> {
    q: Bound<'py, PyAny>,
    k: Bound<'py, PyAny>,
    v: Bound<'py, PyAny>,
    heads_first: bool,
    scale: Option<f32>,
    softcap: Option<f32>,
    sinks: Option<Bound<'py, PyAny>>,
    alibi_slopes: Option<Bound<'py, PyAny>>,
    mask: Option<Bound<'py, PyAny>>,
    bias: Option<Bound<'py, PyAny>>,
    key_indices: Option<Bound<'py, PyAny>>,
    index_block: usize,
    k_scale: f32,
    v_scale: f32,
    k_format: Option<PyBackedStr>,
    v_format: Option<PyBackedStr>,
    k_scales: Option<Bound<'py, PyAny>>,
    v_scales: Option<Bound<'py, PyAny>>,
}

/// [`Arguments`] whose arrays have been borrowed, so that they can be used without the GIL.
pub struct Call {
    q: Input,
    pub k: Input,
    v: Input,
    pub heads_first: bool,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub index_block: Option<usize>,
    pub k_scale: f32,
    pub v_scale: f32,
    pub k_format: Format,
    pub v_format: Format,
    /// The arrays that are given besides Q, K and V.
    optional: Vec<(Role, Input)>,
}

#[derive(Clone, Copy)]
enum Role {
    Sinks,
    AlibiSlopes,
    Mask,
    Bias,
    KeyIndices,
    KScales,
    VScales,
}

impl Call {
    pub fn borrow(given: &Arguments<'_>, on: Location) -> Result<Self> {
        let arrays = [
            ("sinks", &given.sinks, Role::Sinks),
            ("alibi_slopes", &given.alibi_slopes, Role::AlibiSlopes),
            ("mask", &given.mask, Role::Mask),
            ("bias", &given.bias, Role::Bias),
            ("key_indices", &given.key_indices, Role::KeyIndices),
            ("k_scales", &given.k_scales, Role::KScales),
            ("v_scales", &given.v_scales, Role::VScales),
        ];
        let mut optional = Vec::new();
        for (name, object, role) in arrays {
            if let Some(object) = object {
                optional.push((role, Input::borrow(name, object, on)?));
            }
        }
        let (index_block, has_lists) = (given.index_block, given.key_indices.is_some());
        require!(
            has_lists || index_block == 1,
            "index_block is {index_block}, but there are no key_indices"
        );
        let k_format = Format::parse("k_format", given.k_format.as_deref())?;
        let v_format = Format::parse("v_format", given.v_format.as_deref())?;
        Ok(Self {
            q: Input::borrow("q", &given.q, on)?,
            k: Input::borrow("k", &given.k, on)?.stored_as(k_format)?,
            v: Input::borrow("v", &given.v, on)?.stored_as(v_format)?,
            heads_first: given.heads_first,
            scale: given.scale,
            softcap: given.softcap,
            index_block: has_lists.then_some(index_block),
            k_scale: given.k_scale,
            v_scale: given.v_scale,
            k_format,
            v_format,
            optional,
        })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Input> + Clone {
        [&self.q, &self.k, &self.v].into_iter().chain(self.optional.iter().map(|(_, input)| input))
    }

    /// How much of a step these arrays can hold.
    pub fn room(&self) -> Room {
        let scores =
            self.optional.iter().filter(|(role, _)| matches!(role, Role::Mask | Role::Bias));
        let widths = scores.filter_map(|(_, input)| input.foreign().shape.last().copied());
        let rows = |input: &Input| input.foreign().shape.first().copied().unwrap_or(0);
        Room {
            tokens: rows(&self.q),
            k_rows: rows(&self.k),
            seq_len: widths.min().unwrap_or(usize::MAX),
        }
    }

    pub fn tensor<'a, M: ArrayMemory + ?Sized>(&self, input: &'a Input) -> Result<Tensor<'a, M>> {
        tokens_first(input.tensor()?, self.heads_first)
    }

    /// The inputs, and the spec that takes just those.
    pub fn inputs<M: ArrayMemory + ?Sized>(&self, paged: bool) -> Result<(Spec, Inputs<'_, M>)> {
        let (q, k, v) = (self.tensor(&self.q)?, self.tensor(&self.k)?, self.tensor(&self.v)?);
        let mut inputs = Inputs::new(q, k, v).kv_scales(self.k_scale, self.v_scale);
        inputs = self.scale.map_or(inputs, |scale| inputs.scale(scale));
        inputs = self.softcap.map_or(inputs, |softcap| inputs.softcap(softcap));
        inputs = self.index_block.map_or(inputs, |keys| inputs.index_block(keys));
        inputs = self.k_format.blocks().map_or(inputs, |format| inputs.k_format(format));
        inputs = self.v_format.blocks().map_or(inputs, |format| inputs.v_format(format));
        for (role, input) in &self.optional {
            let give = match role {
                Role::Sinks => Inputs::sinks,
                Role::AlibiSlopes => Inputs::alibi_slopes,
                Role::Mask => Inputs::mask,
                Role::Bias => Inputs::bias,
                Role::KeyIndices => Inputs::key_indices,
                Role::KScales => Inputs::k_scales,
                Role::VScales => Inputs::v_scales,
            };
            inputs = give(inputs, self.tensor(input)?);
        }
        let mut spec = inputs.spec()?;
        spec.page_size = paged.then_some(last_axes("k", k.shape())?[0]);
        Ok((spec, inputs))
    }
}
