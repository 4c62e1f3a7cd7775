//! One layer's arrays and numbers, and the spec that they imply.

use heedful::{Inputs, Spec, Tensor};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    array::{Format, Input, last_axes, tokens_first},
    error::{Result, require},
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
    /// The arrays that are given besides Q, K and V, each with the method that takes it.
    optional: Vec<(Input, Give)>,
}

type Give = for<'a> fn(Inputs<'a>, Tensor<'a>) -> Inputs<'a>;

impl Call {
    pub fn borrow(given: &Arguments<'_>) -> Result<Self> {
        let arrays: [(_, _, Give); 7] = [
            ("sinks", &given.sinks, |inputs, tensor| inputs.sinks(tensor)),
            ("alibi_slopes", &given.alibi_slopes, |inputs, tensor| inputs.alibi_slopes(tensor)),
            ("mask", &given.mask, |inputs, tensor| inputs.mask(tensor)),
            ("bias", &given.bias, |inputs, tensor| inputs.bias(tensor)),
            ("key_indices", &given.key_indices, |inputs, tensor| inputs.key_indices(tensor)),
            ("k_scales", &given.k_scales, |inputs, tensor| inputs.k_scales(tensor)),
            ("v_scales", &given.v_scales, |inputs, tensor| inputs.v_scales(tensor)),
        ];
        let mut optional = Vec::new();
        for (name, object, give) in arrays {
            optional.extend(Input::optional(name, object.as_ref())?.map(|input| (input, give)));
        }
        let (index_block, has_lists) = (given.index_block, given.key_indices.is_some());
        require!(
            has_lists || index_block == 1,
            "index_block is {index_block}, but there are no key_indices"
        );
        let k_format = Format::parse("k_format", given.k_format.as_deref())?;
        let v_format = Format::parse("v_format", given.v_format.as_deref())?;
        Ok(Self {
            q: Input::borrow("q", &given.q)?,
            k: Input::borrow("k", &given.k)?.stored_as(k_format)?,
            v: Input::borrow("v", &given.v)?.stored_as(v_format)?,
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
        [&self.q, &self.k, &self.v].into_iter().chain(self.optional.iter().map(|(input, _)| input))
    }

    pub fn tensor<'a>(&self, input: &'a Input) -> Result<Tensor<'a>> {
        tokens_first(input.tensor()?, self.heads_first)
    }

    /// The inputs, and the spec that takes just those.
    pub fn inputs(&self, paged: bool) -> Result<(Spec, Inputs<'_>)> {
        let (q, k, v) = (self.tensor(&self.q)?, self.tensor(&self.k)?, self.tensor(&self.v)?);
        let mut inputs = Inputs::new(q, k, v).kv_scales(self.k_scale, self.v_scale);
        inputs = self.scale.map_or(inputs, |scale| inputs.scale(scale));
        inputs = self.softcap.map_or(inputs, |softcap| inputs.softcap(softcap));
        inputs = self.index_block.map_or(inputs, |keys| inputs.index_block(keys));
        inputs = self.k_format.blocks().map_or(inputs, |format| inputs.k_format(format));
        inputs = self.v_format.blocks().map_or(inputs, |format| inputs.v_format(format));
        for (input, give) in &self.optional {
            inputs = give(inputs, self.tensor(input)?);
        }
        let mut spec = inputs.spec()?;
        spec.page_size = paged.then_some(last_axes("k", k.shape())?[0]);
        Ok((spec, inputs))
    }
}
