//! What the runtime asks of each operator besides attention, and the way from an [`AnySpec`] to it.

use heedful_kernels::{KernelKey, Operator};

use crate::{AnySpec, Backend, Bucket, Cpu, DType, Result, Runtime};

/// Each result of a case, after its name.
pub type Known = Vec<(&'static str, Vec<f32>)>;

/// The part of an operator that lies above the devices.
pub trait Served: Operator + Into<AnySpec> {
    /// Refuses a spec that no device could serve.
    fn check(&self) -> Result<()>;

    /// The type whose tolerance its results have.
    fn dtype(&self) -> DType;

    /// The named results of a small case, which the self-check compares with the CPU's.
    fn known_case<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Known>;
}

/// The same, and the names of its programs, for a spec whose type is not known.
pub(crate) trait AnyServed<D: Backend> {
    /// Checks the spec too.
    fn keys(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<KernelKey<AnySpec>>>;

    fn dtype(&self) -> DType;

    /// The known case's results on the device, and then on the CPU.
    fn known_cases(&self, runtime: &Runtime<D>, cpu: &Runtime<Cpu>) -> Result<[Known; 2]>;
}

impl<D: Backend, O: Served> AnyServed<D> for O {
    fn keys(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<KernelKey<AnySpec>>> {
        self.check()?;
        let keys = runtime.kernels()?.keys(runtime.device(), self, bucket)?;
        Ok(keys.into_iter().map(KernelKey::erased).collect())
    }

    fn dtype(&self) -> DType {
        Served::dtype(self)
    }

    fn known_cases(&self, runtime: &Runtime<D>, cpu: &Runtime<Cpu>) -> Result<[Known; 2]> {
        Ok([self.known_case(runtime)?, self.known_case(cpu)?])
    }
}

/// A spec as the runtime serves it. Attention has tiles, appends and merges, and so a way of its own.
pub(crate) enum Kind<'a, D: Backend> {
    Attention(&'a crate::Spec),
    Other(&'a dyn AnyServed<D>),
}

macro_rules! kind_of {
    ($($variant:ident($spec:ty)),+) => {
        pub(crate) fn kind_of<D: Backend>(spec: &AnySpec) -> Kind<'_, D> {
            match spec {
                AnySpec::Attention(spec) => Kind::Attention(spec),
                $(AnySpec::$variant(spec) => Kind::Other(spec),)+
            }
        }
    };
}
heedful_kernels::operators!(kind_of);
