//! A device that passes everything on to wgpu, counts what a layer must not do, and can be faulty.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use heedful::hal::{
    Device, DeviceError, DeviceInfo, Launch, View, ViewMut,
    wgpu::{Wgpu, WgpuLimits, WgpuMemory, WgpuProgram, WgslSource},
};

/// No other kernel has so many.
const ATTENTION_INPUTS: usize = 7;
const RECURRENT_INPUTS: usize = 6;

pub struct Watched {
    device: Wgpu,
    /// Applied to each word of each launch's parameters.
    fault: fn(u32) -> u32,
    other_calls: AtomicUsize,
    main_grids: Mutex<Vec<usize>>,
    is_dry: bool,
    /// Text to replace in every program.
    edit: Option<[&'static str; 2]>,
}

impl Watched {
    /// Its compiler replaces `from` in the attention kernels that have it.
    pub fn replacing(device: Wgpu, from: &'static str, to: &'static str) -> Self {
        Self { edit: Some([from, to]), ..Self::new(device, |word| word) }
    }

    pub fn new(device: Wgpu, fault: fn(u32) -> u32) -> Self {
        let (other_calls, main_grids) = Default::default();
        Self { device, fault, other_calls, main_grids, is_dry: false, edit: None }
    }

    /// One that notes its launches, but does not run them.
    pub fn dry(device: Wgpu) -> Self {
        Self { is_dry: true, ..Self::new(device, |word| word) }
    }

    /// The workgroups of each launch of an operator's main kernel since this was last asked.
    pub fn take_main_grids(&self) -> Vec<usize> {
        std::mem::take(&mut self.main_grids.lock().unwrap())
    }

    /// How often it has been asked to do anything but launch.
    pub fn other_calls(&self) -> usize {
        self.other_calls.load(Ordering::Relaxed)
    }

    fn counted(&self) -> &Wgpu {
        self.other_calls.fetch_add(1, Ordering::Relaxed);
        &self.device
    }
}

impl Device for Watched {
    type Source = WgslSource;
    type Program = WgpuProgram;
    type Memory = WgpuMemory;
    type Buffer = Box<WgpuMemory>;
    type Limits = WgpuLimits;

    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn limits(&self) -> &WgpuLimits {
        self.device.limits()
    }

    fn alloc(&self, bytes: usize) -> Result<Self::Buffer, DeviceError> {
        self.counted().alloc(bytes)
    }

    fn write(&self, target: ViewMut<'_, WgpuMemory>, data: &[u8]) -> Result<(), DeviceError> {
        self.counted().write(target, data)
    }

    fn read(&self, source: View<'_, WgpuMemory>, data: &mut [u8]) -> Result<(), DeviceError> {
        self.counted().read(source, data)
    }

    fn compile(&self, source: &WgslSource) -> Result<WgpuProgram, DeviceError> {
        let module = source.module();
        let Some([from, to]) = self.edit.filter(|[from, _]| module.contains(from)) else {
            return self.counted().compile(source);
        };
        // The last line declares the parameters, and is added again.
        let (code, _) = module.trim_end().rsplit_once('\n').expect("a module has many lines");
        let edited = WgslSource::new("edited", code.replace(from, to), ATTENTION_INPUTS, 1);
        // SAFETY: no edit in these tests changes a loop or a store.
        self.counted().compile(&unsafe { edited.trusted() })
    }

    unsafe fn launch(
        &self,
        program: &WgpuProgram,
        launch: Launch<'_, '_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        if matches!(launch.inputs.len(), ATTENTION_INPUTS | RECURRENT_INPUTS) {
            let groups = launch.grid.iter().product::<u32>() as usize;
            self.main_grids.lock().unwrap().push(groups);
        }
        if self.is_dry {
            return Ok(());
        }
        let words = launch.params.chunks(4).map(bytemuck::pod_read_unaligned).map(self.fault);
        let params: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
        let mut faulty = Launch::new(launch.grid, launch.inputs, launch.outputs, &());
        (faulty.params, faulty.handover) = (&params, launch.handover);
        // SAFETY: the caller vouches for the launch, and no fault raises a count or an address.
        unsafe { self.device.launch(program, faulty) }
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.counted().sync()
    }
}
