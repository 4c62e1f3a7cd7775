//! The CPU behind a wrapper that gets one thing wrong, as a new back end might.

mod fault;
mod linear;

pub use fault::Fault;
use fault::{Copied, Launched};
use heedful::{
    Bucket, Cpu, Device, Feature, Runtime, Spec,
    backend::{
        AppendArgs, AttendArgs, CheckedBatch, Compiled, KernelKey, Kernels, MergeArgs, Operand,
        Operation, Operators, Tiles,
    },
    hal::{
        DeviceError, DeviceInfo, DeviceKind, Launch, View, ViewMut,
        cpu::{CpuProgram, CpuSource, HostBuffer},
    },
};
pub use linear::LinearFault;

type Result<T = ()> = std::result::Result<T, DeviceError>;

pub struct Faulty {
    cpu: Cpu,
    info: DeviceInfo,
    fault: Fault,
    claimed: Vec<Feature>,
    /// `None` if it lacks linear attention.
    linear: Option<LinearFault>,
}

/// A device that claims all that the CPU does.
pub fn runtime(fault: Fault) -> Runtime<Faulty> {
    claiming(fault, CpuSource::features(&cpu()))
}

/// A port that lists no features.
pub fn baseline(fault: Fault) -> Runtime<Faulty> {
    claiming(fault, Feature::BASELINE.to_vec())
}

pub fn claiming(fault: Fault, claimed: Vec<Feature>) -> Runtime<Faulty> {
    device(fault, claimed, None)
}

/// A port that also has linear attention.
pub fn with_linear(fault: LinearFault) -> Runtime<Faulty> {
    device(Fault::None, Feature::BASELINE.to_vec(), Some(fault))
}

fn device(fault: Fault, claimed: Vec<Feature>, linear: Option<LinearFault>) -> Runtime<Faulty> {
    let info = DeviceInfo::new("faulty", "a faulty device", DeviceKind::Emulated, "1.0");
    Runtime::new(Faulty { cpu: cpu(), info, fault, claimed, linear })
}

fn cpu() -> Cpu {
    Cpu::builder().threads(1).build().unwrap()
}

pub struct FaultySource(CpuSource);

impl Device for Faulty {
    type Source = FaultySource;
    type Program = CpuProgram;
    type Memory = [u8];
    type Buffer = HostBuffer;
    type Limits = ();

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &() {
        &()
    }

    fn alloc(&self, bytes: usize) -> Result<HostBuffer> {
        self.cpu.alloc(bytes)
    }

    fn write(&self, target: ViewMut<'_>, data: &[u8]) -> Result {
        self.cpu.write(target, data)
    }

    fn read(&self, source: View<'_>, data: &mut [u8]) -> Result {
        self.cpu.read(source, data)
    }

    fn compile(&self, FaultySource(source): &FaultySource) -> Result<CpuProgram> {
        self.cpu.compile(source)
    }

    unsafe fn launch(&self, program: &CpuProgram, launch: Launch<'_, '_, [u8]>) -> Result {
        // SAFETY: the contract is the caller's.
        unsafe { self.cpu.launch(program, launch) }
    }

    fn sync(&self) -> Result {
        self.cpu.sync()
    }
}

/// Sequences run one at a time, so that a fault can depend on each.
pub struct Plan {
    spec: Spec,
    batch: CheckedBatch,
    copied: Copied,
    on_cpu: <CpuSource as Kernels<Cpu>>::Plan,
}

fn on_cpu<S: Copy>(programs: &[Compiled<Faulty, S>]) -> Vec<Compiled<Cpu, S>> {
    programs.iter().map(|it| Compiled { key: it.key, program: it.program.clone() }).collect()
}

impl Kernels<Faulty> for FaultySource {
    type Plan = Plan;

    fn features(device: &Faulty) -> Vec<Feature> {
        device.claimed.clone()
    }

    fn operators(device: &Faulty) -> Operators<Faulty> {
        device.linear.map_or_else(Operators::new, linear::operators)
    }

    fn keys(
        device: &Faulty,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>> {
        if let Some(reason) = device.fault.refusal(spec) {
            return Err(DeviceError::Unsupported(reason.into()));
        }
        CpuSource::keys(&device.cpu, operation, spec, bucket, tiles)
    }

    fn source(device: &Faulty, key: &KernelKey) -> Result<Self> {
        CpuSource::source(&device.cpu, key).map(Self)
    }

    fn new_plan(
        device: &Faulty,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<Faulty>>,
    ) -> Result<Plan> {
        let on_cpu = CpuSource::new_plan(&device.cpu, spec, bucket, on_cpu(&programs))?;
        Ok(Plan { spec: *spec, batch: CheckedBatch::default(), copied: Copied::default(), on_cpu })
    }

    fn lower(_: &Faulty, plan: &mut Plan, batch: &CheckedBatch) -> Result {
        (plan.batch, plan.copied) = (batch.clone(), Copied::default());
        Ok(())
    }

    fn plan_bytes(_: &Plan) -> usize {
        0
    }

    unsafe fn attend(device: &Faulty, plan: &mut Plan, mut args: AttendArgs<'_, [u8]>) -> Result {
        let Plan { spec, batch, copied, on_cpu } = plan;
        for sequence in &batch.sequences {
            let call = Launched { fault: device.fault, spec, batch, sequence };
            let batch = &call.spoilt_batch(&args);
            CpuSource::lower(&device.cpu, on_cpu, batch)?;
            let mut spoilt = AttendArgs { batch, ..reborrow(&mut args) };
            call.spoil_args(&mut spoilt, copied);
            // SAFETY: the caller vouches for the originals. A fault only shortens a sequence,
            // lowers a stride or a page id, changes a number, or gives a whole copy of an input
            // that was made for this batch, so no access reaches further.
            unsafe { CpuSource::attend(&device.cpu, on_cpu, spoilt) }?;
            call.spoil_out(&mut args);
        }
        Ok(())
    }

    unsafe fn append(
        device: &Faulty,
        programs: &[Compiled<Faulty>],
        args: AppendArgs<'_, [u8]>,
    ) -> Result {
        let mut new = Copied::default();
        let mut args = AppendArgs { ..args };
        device.fault.spoil_append(&programs[0].key.spec, &mut args, &mut new);
        // SAFETY: the contract is the caller's, and the scale is still positive.
        unsafe { CpuSource::append(&device.cpu, &on_cpu(programs), args) }
    }

    unsafe fn merge(
        device: &Faulty,
        programs: &[Compiled<Faulty>],
        args: MergeArgs<'_, [u8]>,
    ) -> Result {
        let mut lses = Copied::default();
        let mut args = MergeArgs { ..args };
        device.fault.spoil_merge(&mut args, &mut lses);
        // SAFETY: the contract is the caller's, and fewer states reach no further.
        unsafe { CpuSource::merge(&device.cpu, &on_cpu(programs), args) }
    }
}

fn reborrow<'a>(args: &'a mut AttendArgs<'_, [u8]>) -> AttendArgs<'a, [u8]> {
    let output = |Operand { view, shape, strides }: &'a mut Operand<ViewMut<'_>>| Operand {
        view: view.reborrow(),
        shape: *shape,
        strides: *strides,
    };
    AttendArgs { out: output(&mut args.out), lse: args.lse.as_mut().map(output), ..*args }
}
