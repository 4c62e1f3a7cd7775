//! What the runtime asks of each operator, and the way from an [`AnySpec`] to it.

use std::fmt;

use crate::{AnySpec, Backend, Bucket, Result, Runtime, runtime::AnyKey};

/// The part of an operator that lies above the devices.
pub trait Served: Copy + fmt::Debug + Into<AnySpec> {
    /// Refuses a spec that no device could serve.
    fn check(&self) -> Result<()>;

    /// The programs of a plan in `bucket`, or why the device cannot run one.
    fn keys<D: Backend>(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<AnyKey>>;

    /// Compares the device with the CPU on a small known case.
    fn self_check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()>;
}

macro_rules! served_by_variant {
    ($($variant:ident($spec:ty)),+) => {
        impl Served for AnySpec {
            fn check(&self) -> Result<()> {
                match self {
                    Self::Attention(spec) => spec.check(),
                    $(Self::$variant(spec) => spec.check(),)+
                }
            }

            fn keys<D: Backend>(&self, on: &Runtime<D>, bucket: &Bucket) -> Result<Vec<AnyKey>> {
                match self {
                    Self::Attention(spec) => spec.keys(on, bucket),
                    $(Self::$variant(spec) => spec.keys(on, bucket),)+
                }
            }

            fn self_check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
                match self {
                    Self::Attention(spec) => spec.self_check(runtime),
                    $(Self::$variant(spec) => spec.self_check(runtime),)+
                }
            }
        }
    };
}
heedful_kernels::operators!(served_by_variant);
