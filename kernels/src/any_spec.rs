//! The list of operators, and a spec that may be any one's.

use heedful_hal::DeviceError;
use serde::Serialize;

use crate::{Backend, KernelKey, Kernels, Operator, Operators, Spec};

/// The one list of operators. It calls the macro that it is given with a variant and a spec for each.
#[doc(hidden)]
#[macro_export]
macro_rules! operators {
    ($then:ident) => {
        $then! {
            DeltaRule($crate::DeltaSpec),
            CausalConv($crate::ConvSpec)
        }
    };
}

macro_rules! any_spec {
    ($($variant:ident($spec:ty)),+) => {
        /// The spec of a layer of any operator.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
        #[serde(untagged)]
        pub enum AnySpec {
            /// Softmax attention.
            Attention(Spec),
            $(
                #[doc = concat!("A layer of `", stringify!($variant), "`.")]
                $variant($spec),
            )+
        }

        impl AnySpec {
            /// The name of its operator.
            pub fn operator(&self) -> &'static str {
                match self {
                    Self::Attention(_) => "attention",
                    $(Self::$variant(_) => <$spec>::NAME,)+
                }
            }
        }

        impl KernelKey<AnySpec> {
            /// The source of the program that it names, given the device's own `operators`.
            pub fn source<D: Backend>(
                &self,
                device: &D,
                operators: &Operators<D>,
            ) -> Result<D::Source, DeviceError> {
                match self.spec {
                    AnySpec::Attention(spec) => D::Source::source(device, &self.with_spec(spec)),
                    $(AnySpec::$variant(spec) => {
                        operators.require(device)?.source(device, &self.with_spec(spec))
                    })+
                }
            }
        }

        $(impl From<$spec> for AnySpec {
            fn from(spec: $spec) -> Self {
                Self::$variant(spec)
            }
        })+
    };
}
operators!(any_spec);

impl From<Spec> for AnySpec {
    fn from(spec: Spec) -> Self {
        Self::Attention(spec)
    }
}

impl<S: Copy + Into<AnySpec>> KernelKey<S> {
    /// The same key, in the type that all operators' keys have in the cache.
    pub fn erased(self) -> KernelKey<AnySpec> {
        self.with_spec(self.spec.into())
    }
}
