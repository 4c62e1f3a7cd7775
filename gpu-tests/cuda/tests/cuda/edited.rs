//! A CUDA device that shows each program's source to a test, which may change it.

use heedful::hal::{
    Device, DeviceError, DeviceInfo, Launch, View, ViewMut,
    cuda::{Cuda, CudaBuffer, CudaLimits, CudaMemory, CudaProgram, CudaSource},
};

use crate::Outcome;

pub struct Edited {
    cuda: Cuda,
    edit: Box<dyn Fn(&mut CudaSource) + Send + Sync>,
}

impl Edited {
    pub fn new(edit: impl Fn(&mut CudaSource) + Send + Sync + 'static) -> Outcome<Self> {
        Ok(Self { cuda: Cuda::new()?, edit: Box::new(edit) })
    }

    /// Replaces `from` in every attention kernel, each of which must have it just once.
    pub fn replacing(from: &'static str, to: &'static str) -> Outcome<Self> {
        Self::new(move |source| {
            if source.entry.starts_with("attend") {
                assert_eq!(source.text.matches(from).count(), 1, "{from} in {}", source.entry);
                source.text = source.text.replace(from, to);
            }
        })
    }
}

impl Device for Edited {
    type Source = CudaSource;
    type Program = CudaProgram;
    type Memory = CudaMemory;
    type Buffer = CudaBuffer;
    type Limits = CudaLimits;

    fn compile(&self, source: &CudaSource) -> Result<CudaProgram, DeviceError> {
        let mut source = source.clone();
        (self.edit)(&mut source);
        self.cuda.compile(&source)
    }

    fn info(&self) -> &DeviceInfo {
        self.cuda.info()
    }

    fn limits(&self) -> &CudaLimits {
        self.cuda.limits()
    }

    fn alloc(&self, bytes: usize) -> Result<CudaBuffer, DeviceError> {
        self.cuda.alloc(bytes)
    }

    fn write(&self, to: ViewMut<'_, CudaMemory>, from: &[u8]) -> Result<(), DeviceError> {
        self.cuda.write(to, from)
    }

    fn read(&self, from: View<'_, CudaMemory>, to: &mut [u8]) -> Result<(), DeviceError> {
        self.cuda.read(from, to)
    }

    unsafe fn launch(
        &self,
        program: &CudaProgram,
        launch: Launch<'_, '_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise. No edit in these tests changes an address.
        unsafe { self.cuda.launch(program, launch) }
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.cuda.sync()
    }
}
