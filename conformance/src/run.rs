//! Runs a case on a device.

use heedful::{
    Attention, Backend, DType, DeviceTensor, Inputs, KvLayout, Outputs, Result, Runtime,
};

use crate::{Case, Comparison, HostTensor, compare_lse, compare_out};

/// What a device gave for a case.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Results {
    /// `[tokens, q_heads, v_head_dim]` in Q's type.
    pub out: HostTensor,
    /// `[tokens, q_heads]` in f32.
    pub lse: HostTensor,
}

impl Results {
    /// Compares `out`, then `lse`, with the case's expected values, where it has them.
    pub fn compare(&self, case: &Case) -> [Option<Comparison>; 2] {
        let dtype = self.out.dtype();
        [
            case.expected_out.as_ref().map(|out| compare_out(dtype, &self.out.to_f32(), out)),
            case.expected_lse.as_ref().map(|lse| compare_lse(dtype, &self.lse.to_f32(), lse)),
        ]
    }
}

impl Case {
    /// Uploads the case, runs it in a bucket that fits it, and downloads the results.
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Results> {
        let (spec, device) = (self.spec()?, runtime.device());
        let mut plan = Attention::new(runtime, spec)?.plan(&self.batch(), self.mask)?;
        let (q, k, v) = (self.q.upload(device)?, self.k.upload(device)?, self.v.upload(device)?);
        let layout = self.paged.unwrap_or(KvLayout::TokenMajor);
        let (k, v) = (layout.as_token_major(k.view())?, layout.as_token_major(v.view())?);
        let mut inputs = Inputs::new(q.view(), k, v).kv_scales(self.k_scale, self.v_scale);
        inputs = self.scale.map_or(inputs, |scale| inputs.scale(scale));
        inputs = self.softcap.map_or(inputs, |softcap| inputs.softcap(softcap));
        let upload = |tensor: &Option<HostTensor>| tensor.as_ref().map(|t| t.upload(device));
        let (sinks, slopes) = (upload(&self.sinks), upload(&self.alibi_slopes));
        let (sinks, slopes) = (sinks.transpose()?, slopes.transpose()?);
        let (mask, bias) =
            (upload(&self.mask_tensor).transpose()?, upload(&self.bias).transpose()?);
        inputs = sinks.as_ref().map_or(inputs, |sinks| inputs.sinks(sinks.view()));
        inputs = slopes.as_ref().map_or(inputs, |slopes| inputs.alibi_slopes(slopes.view()));
        inputs = mask.as_ref().map_or(inputs, |mask| inputs.mask(mask.view()));
        inputs = bias.as_ref().map_or(inputs, |bias| inputs.bias(bias.view()));

        let shape = [self.q.shape()[0], spec.q_heads, spec.v_head_dim];
        let mut out = DeviceTensor::zeros(device, spec.dtype, &shape)?;
        let mut lse = DeviceTensor::zeros(device, DType::F32, &shape[..2])?;
        plan.run(inputs, Outputs::new(out.view_mut()).lse(lse.view_mut()))?;
        let (out, lse) = (HostTensor::download(device, &out)?, HostTensor::download(device, &lse)?);
        Ok(Results { out, lse })
    }
}
