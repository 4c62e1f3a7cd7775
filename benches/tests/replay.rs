//! A replay's spot checks, against a device that is slightly wrong.

use std::sync::atomic::{AtomicUsize, Ordering};

use heedful::{
    Cpu, Device, Error, Runtime,
    hal::{DeviceError, DeviceInfo, Launch, View, ViewMut},
};
use heedful_benches::replay::{self, Options};

/// The CPU, except that it loses one launch in every `period`.
struct Forgetful {
    cpu: Cpu,
    period: usize,
    launches: AtomicUsize,
}

impl Device for Forgetful {
    type Source = <Cpu as Device>::Source;
    type Program = <Cpu as Device>::Program;
    type Memory = [u8];
    type Buffer = <Cpu as Device>::Buffer;
    type Limits = <Cpu as Device>::Limits;

    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn limits(&self) -> &Self::Limits {
        self.cpu.limits()
    }

    fn alloc(&self, bytes: usize) -> Result<Self::Buffer, DeviceError> {
        self.cpu.alloc(bytes)
    }

    fn write(&self, target: ViewMut<'_>, data: &[u8]) -> Result<(), DeviceError> {
        self.cpu.write(target, data)
    }

    fn read(&self, source: View<'_>, data: &mut [u8]) -> Result<(), DeviceError> {
        self.cpu.read(source, data)
    }

    fn compile(&self, source: &Self::Source) -> Result<Self::Program, DeviceError> {
        self.cpu.compile(source)
    }

    unsafe fn launch(
        &self,
        program: &Self::Program,
        launch: Launch<'_, '_, [u8]>,
    ) -> Result<(), DeviceError> {
        if (self.launches.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(self.period) {
            return Ok(());
        }
        // SAFETY: the caller has made the same promises to this device.
        unsafe { self.cpu.launch(program, launch) }
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.cpu.sync()
    }
}

#[test]
fn a_device_that_loses_launches_fails_the_spot_checks() {
    let requests = Vec::from_iter(replay::builtin_trace().take(4));
    let model = replay::builtin_model().unwrap().with_layer_count(1).unwrap();
    let serve = |period| {
        let device = Forgetful { cpu: Cpu::new().unwrap(), period, launches: AtomicUsize::new(0) };
        let mut options = Options::default();
        options.self_check = false;
        replay::run(&Runtime::new(device), &model, &requests, &options, |_| ())
    };
    assert!(serve(usize::MAX).unwrap().spot_checks > 0);
    assert!(matches!(serve(7), Err(Error::SelfCheck(_))));
}
