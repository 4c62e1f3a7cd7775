//! Runs a call on its tensors' device, as a candle operator: asking for its gradient is an error.

use std::sync::OnceLock;

use candle_core::{CpuStorage, CustomOp3, Layout, Result, Shape, backend::BackendStorage};
use heedful::{Cpu, PlanCache};

use crate::{
    cpu::{self, Lent},
    op::{Attend, out_shape},
};

impl CustomOp3 for Attend {
    fn name(&self) -> &'static str {
        "heedful-attention"
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        static PLANS: OnceLock<PlanCache<Cpu>> = OnceLock::new();
        let runtime = cpu::runtime()?;
        let plans = PLANS.get_or_init(|| PlanCache::new(runtime));

        let qkv = [cpu::view(q, q_layout)?, cpu::view(k, k_layout)?, cpu::view(v, v_layout)?];
        let lent = self.scores.alibi_slopes.as_ref().map(Lent::new);
        let slopes = lent.as_ref().map(Lent::view).transpose()?;
        let shape = out_shape(q_layout, v_layout)?;
        Ok((cpu::new_storage(&shape, q.dtype(), |out| self.run(plans, qkv, slopes, out))?, shape))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &candle_core::CudaStorage,
        q_layout: &Layout,
        k: &candle_core::CudaStorage,
        k_layout: &Layout,
        v: &candle_core::CudaStorage,
        v_layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        crate::cuda::attend(self, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }
}
