//! A device's other operators, as those of the [`AnyDevice`] that holds it.

use std::sync::Arc;

use heedful_kernels::{
    Compiled, KernelKey, Kernels, Operator, OperatorKernels, OperatorPlan, Operators,
};

use super::{
    AnyDevice, AnyMemory, AnySource,
    erased::{Result, foreign, inner_programs},
};
use crate::{Backend, Bucket};

macro_rules! passed_on {
    ($($variant:ident($spec:ty)),+) => {
        pub(super) fn passed_on<D: Backend>(device: &D) -> Operators<AnyDevice> {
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

fn inner<D: Backend>(device: &AnyDevice) -> Result<&D> {
    device.downcast_ref().ok_or_else(|| foreign("operator"))
}

impl<D: Backend, O: Operator> OperatorKernels<AnyDevice, O>
    for Inner<Arc<dyn OperatorKernels<D, O>>>
{
    fn keys(&self, device: &AnyDevice, spec: &O, bucket: &Bucket) -> Result<Vec<KernelKey<O>>> {
        self.0.keys(inner(device)?, spec, bucket)
    }

    fn source(&self, device: &AnyDevice, key: &KernelKey<O>) -> Result<AnySource> {
        Ok(AnySource(Box::new(self.0.source(inner(device)?, key)?)))
    }

    fn new_plan(
        &self,
        device: &AnyDevice,
        spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<AnyDevice, O>>,
    ) -> Result<Box<dyn OperatorPlan<AnyDevice, O>>> {
        let programs = inner_programs(programs.iter().map(|each| (each.key, &*each.program)))?;
        Ok(Box::new(Inner(self.0.new_plan(inner(device)?, spec, bucket, programs)?)))
    }
}

impl<D: Backend, O: Operator> OperatorPlan<AnyDevice, O> for Inner<Box<dyn OperatorPlan<D, O>>> {
    fn lower(&mut self, device: &AnyDevice, batch: &O::Batch) -> Result {
        self.0.lower(inner(device)?, batch)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    unsafe fn run(&mut self, device: &AnyDevice, args: O::Args<'_, AnyMemory>) -> Result {
        let args = O::inner_args::<AnyMemory, D::Memory>(args)?;
        // SAFETY: the caller's promise holds for the same plan and the same bytes.
        unsafe { self.0.run(inner(device)?, args) }
    }
}
