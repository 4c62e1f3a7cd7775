//! The names by which users choose among the devices that come with Heedful.

use std::{fmt, str::FromStr};

use heedful_hal::{DeviceError, by_name, cpu::CpuBuilder};
use strum::{Display, IntoStaticStr, VariantArray};

use super::AnyDevice;
use crate::{Error, Result};

/// A kind of device that comes with Heedful, whether or not this build has its cargo feature.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Display, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    /// The host's cores.
    #[default]
    Cpu,
    /// A GPU through Vulkan, Metal or DirectX 12.
    Wgpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl Family {
    /// Every family.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The name in a [`DeviceName`], which for a GPU is also that of its cargo feature.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A device as a user names it: `cpu`, `wgpu` or `cuda`, with an optional index as in `cuda:1`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct DeviceName {
    /// The kind of device.
    pub family: Family,
    /// Which one of that kind.
    pub index: usize,
}

impl DeviceName {
    /// Device `index` of `family`.
    pub const fn new(family: Family, index: usize) -> Self {
        Self { family, index }
    }

    /// Opens the device. `cpu` holds the options that apply if it is the CPU, and wgpu takes its
    /// own from `HEEDFUL_WGPU`. For any others, build the device and call [`AnyDevice::new`].
    ///
    /// # Errors
    ///
    /// [`DeviceError::Missing`] if there is no such device, or this build lacks its cargo feature.
    pub fn open(self, cpu: CpuBuilder) -> Result<AnyDevice> {
        let missing = |message| Err(DeviceError::Missing(message).into());
        match (self.family, self.index) {
            (Family::Cpu, 0) => Ok(AnyDevice::new(cpu.build()?)),
            (Family::Cpu, _) => missing(format!("the device is {self}, but there is only cpu:0")),
            #[cfg(feature = "wgpu")]
            (Family::Wgpu, index) => {
                let builder = heedful_hal::wgpu::Wgpu::builder().adapter(index).with_env()?;
                Ok(AnyDevice::new(builder.build()?))
            }
            #[cfg(feature = "cuda")]
            (Family::Cuda, index) => {
                Ok(AnyDevice::new(heedful_hal::cuda::Cuda::builder().index(index).build()?))
            }
            #[cfg(not(all(feature = "wgpu", feature = "cuda")))]
            (family, _) => {
                missing(format!("this build lacks {family}: rebuild with --features {family}"))
            }
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (family, index) = text.split_once(':').unwrap_or((text, "0"));
        let family = by_name("the device", family).ok();
        let name = family.zip(index.parse().ok()).map(|(family, index)| Self { family, index });
        name.ok_or_else(|| {
            Error::Invalid(format!(
                "the device is {text:?}, but must be cpu, wgpu or cuda, with an optional index \
                 as in cuda:1"
            ))
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            0 => write!(f, "{}", self.family),
            index => write!(f, "{}:{index}", self.family),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cpu;

    #[test]
    fn a_name_reads_back_as_it_is_written() {
        for text in ["cpu", "wgpu:2", "cuda:1"] {
            assert_eq!(text.parse::<DeviceName>().unwrap().to_string(), text);
        }
        assert_eq!("CUDA:0".parse(), Ok(DeviceName::new(Family::Cuda, 0)));
    }

    #[test]
    fn a_bad_name_is_refused_with_the_good_ones() {
        for text in ["", "tpu", "cuda:", "cuda:-1", "cpu:0:0"] {
            let message = text.parse::<DeviceName>().unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}, but must be cpu, wgpu or cuda")));
        }
    }

    #[test]
    fn a_second_cpu_is_missing() {
        let opened = DeviceName::new(Family::Cpu, 1).open(Cpu::builder());
        assert!(matches!(opened, Err(Error::Device(DeviceError::Missing(_)))));
    }
}
