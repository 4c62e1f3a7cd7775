//! One layer's arrays and numbers, and the spec that they imply.

use heedful::{Inputs, KvLayout, Spec, Tensor};
use heedful_conformance::{Case, CaseSequence};
use pyo3::prelude::*;

use crate::{
    array::{Input, last_axes, tokens_first},
    error::Result,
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
    k_scale: f32,
    v_scale: f32,
    sinks: Option<Bound<'py, PyAny>>,
    alibi_slopes: Option<Bound<'py, PyAny>>,
    mask: Option<Bound<'py, PyAny>>,
    bias: Option<Bound<'py, PyAny>>,
}

/// [`Arguments`] whose arrays have been borrowed, so that they can be used without the GIL.
pub struct Call {
    q: Input,
    k: Input,
    v: Input,
    pub heads_first: bool,
    scale: Option<f32>,
    softcap: Option<f32>,
    k_scale: f32,
    v_scale: f32,
    sinks: Option<Input>,
    alibi_slopes: Option<Input>,
    mask: Option<Input>,
    bias: Option<Input>,
}

impl Call {
    pub fn borrow(given: &Arguments<'_>) -> Result<Self> {
        Ok(Self {
            q: Input::borrow("q", &given.q)?,
            k: Input::borrow("k", &given.k)?,
            v: Input::borrow("v", &given.v)?,
            heads_first: given.heads_first,
            scale: given.scale,
            softcap: given.softcap,
            k_scale: given.k_scale,
            v_scale: given.v_scale,
            sinks: Input::optional("sinks", given.sinks.as_ref())?,
            alibi_slopes: Input::optional("alibi_slopes", given.alibi_slopes.as_ref())?,
            mask: Input::optional("mask", given.mask.as_ref())?,
            bias: Input::optional("bias", given.bias.as_ref())?,
        })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Input> + Clone {
        let optional = [&self.sinks, &self.alibi_slopes, &self.mask, &self.bias];
        [&self.q, &self.k, &self.v].into_iter().chain(optional.into_iter().flatten())
    }

    fn tensor<'a>(&self, input: &'a Input) -> Result<Tensor<'a>> {
        tokens_first(input.tensor()?, self.heads_first)
    }

    /// The inputs, and the spec that takes just those.
    pub fn inputs(&self, paged: bool) -> Result<(Spec, Inputs<'_>)> {
        let (q, k, v) = (self.tensor(&self.q)?, self.tensor(&self.k)?, self.tensor(&self.v)?);
        let mut inputs = Inputs::new(q, k, v).kv_scales(self.k_scale, self.v_scale);
        if let Some(scale) = self.scale {
            inputs = inputs.scale(scale);
        }
        if let Some(softcap) = self.softcap {
            inputs = inputs.softcap(softcap);
        }
        if let Some(sinks) = &self.sinks {
            inputs = inputs.sinks(sinks.tensor()?);
        }
        if let Some(slopes) = &self.alibi_slopes {
            inputs = inputs.alibi_slopes(slopes.tensor()?);
        }
        if let Some(mask) = &self.mask {
            inputs = inputs.mask(self.tensor(mask)?);
        }
        if let Some(bias) = &self.bias {
            inputs = inputs.bias(self.tensor(bias)?);
        }
        let mut spec = inputs.spec()?;
        spec.page_size = paged.then_some(last_axes("k", k.shape())?[0]);
        Ok((spec, inputs))
    }

    /// A copy of the call, for sequences that are packed end to end.
    pub fn to_case(&self, sequences: Vec<CaseSequence>, paged: bool) -> Result<Case> {
        let copy = |input: &Option<Input>| input.as_ref().map(Input::to_host_tensor).transpose();
        let qkv = [self.q.to_host_tensor()?, self.k.to_host_tensor()?, self.v.to_host_tensor()?];
        let mut case = Case::new(qkv, sequences);
        let layout = if self.heads_first { KvLayout::HeadMajor } else { KvLayout::TokenMajor };
        case.paged = paged.then_some(layout);
        (case.scale, case.softcap) = (self.scale, self.softcap);
        (case.k_scale, case.v_scale) = (self.k_scale, self.v_scale);
        (case.sinks, case.alibi_slopes) = (copy(&self.sinks)?, copy(&self.alibi_slopes)?);
        (case.mask_tensor, case.bias) = (copy(&self.mask)?, copy(&self.bias)?);
        Ok(case)
    }
}
