//! A device's other operators, as those of the [`AnyDevice`](super::AnyDevice) that holds it.

use std::sync::Arc;

use heedful_kernels::{
    Compiled, KernelKey, Kernels, Operator, OperatorKernels, OperatorPlan, Operators,
};

use super::{
    AnyMemory, AnyProgram, AnySource,
    erased::{Result, foreign, inner_programs},
};
use crate::{Backend, Bucket, Device};

/// What these kernels need of the outer device.
pub(super) trait Holder:
    Device<Source = AnySource, Program = AnyProgram, Memory = AnyMemory>
{
    /// The device inside, if it is a `D`.
    fn held<D: Backend>(&self) -> Option<&D>;
}

macro_rules! passed_on {
    ($($variant:ident($spec:ty)),+) => {
        pub(super) fn passed_on<H: Holder, D: Backend>(device: &D) -> Operators<H> {
            let (inner, mut operators) = (D::Source::operators(device), Operators::new());
            $(if let Some(kernels) = inner.get::<$spec>() {
                operators = operators.with(Inner(Arc::clone(kernels)));
            })+
            operators
        }
    };
}
heedful_kernels::operators!(passed_on);

/// The kernels or the plan of the device inside.
struct Inner<T>(T);

fn inner<D: Backend>(device: &impl Holder) -> Result<&D> {
    device.held().ok_or_else(|| foreign("operator"))
}

impl<H: Holder, D: Backend, O: Operator> OperatorKernels<H, O>
    for Inner<Arc<dyn OperatorKernels<D, O>>>
{
    fn keys(&self, device: &H, spec: &O, bucket: &Bucket) -> Result<Vec<KernelKey<O>>> {
        self.0.keys(inner(device)?, spec, bucket)
    }

    fn source(&self, device: &H, key: &KernelKey<O>) -> Result<AnySource> {
        Ok(AnySource(Box::new(self.0.source(inner(device)?, key)?)))
    }

    fn new_plan(
        &self,
        device: &H,
        spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<H, O>>,
    ) -> Result<Box<dyn OperatorPlan<H, O>>> {
        let programs = inner_programs(programs.iter().map(|each| (each.key, &*each.program)))?;
        Ok(Box::new(Inner(self.0.new_plan(inner(device)?, spec, bucket, programs)?)))
    }
}

impl<H: Holder, D: Backend, O: Operator> OperatorPlan<H, O> for Inner<Box<dyn OperatorPlan<D, O>>> {
    fn lower(&mut self, device: &H, batch: &O::Batch) -> Result {
        self.0.lower(inner(device)?, batch)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    unsafe fn run(&mut self, device: &H, args: O::Args<'_, AnyMemory>) -> Result {
        let args = O::inner_args::<AnyMemory, D::Memory>(args)?;
        // SAFETY: the caller's promise holds for the same plan and the same bytes.
        unsafe { self.0.run(inner(device)?, args) }
    }
}
