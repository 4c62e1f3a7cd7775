//! A stand-in for a GPU that is not present.

use std::convert::Infallible;

use crate::{Device, DeviceError, DeviceInfo, Launch, View, ViewMut};

/// A description of a device of type `D`: sources can be generated for it, but nothing runs.
pub struct Target<D: Device> {
    pub(crate) info: DeviceInfo,
    pub(crate) limits: D::Limits,
}

impl<D: Device> Target<D> {
    fn refuse<T>(&self, action: &str) -> Result<T, DeviceError> {
        let name = &self.info.name;
        Err(DeviceError::Unsupported(format!("cannot {action}: {name} only describes a GPU")))
    }
}

impl<D: Device<Limits: Send + Sync>> Device for Target<D> {
    type Source = D::Source;
    type Program = Infallible;
    type Memory = D::Memory;
    type Buffer = D::Buffer;
    type Limits = D::Limits;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &D::Limits {
        &self.limits
    }

    fn alloc(&self, _: usize) -> Result<D::Buffer, DeviceError> {
        self.refuse("allocate")
    }

    fn write(&self, _: ViewMut<'_, D::Memory>, _: &[u8]) -> Result<(), DeviceError> {
        self.refuse("write")
    }

    fn read(&self, _: View<'_, D::Memory>, _: &mut [u8]) -> Result<(), DeviceError> {
        self.refuse("read")
    }

    fn compile(&self, _: &D::Source) -> Result<Infallible, DeviceError> {
        self.refuse("compile")
    }

    unsafe fn launch(
        &self,
        program: &Infallible,
        _: Launch<'_, '_, D::Memory>,
    ) -> Result<(), DeviceError> {
        match *program {}
    }

    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}
