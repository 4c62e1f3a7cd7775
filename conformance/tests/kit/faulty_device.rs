//! The CPU behind a wrapper that gets one thing wrong, as a new back end might.

use heedful::{
    Bucket, Cpu, Device, Runtime, Spec,
    backend::{
        AppendArgs, AttendArgs, CheckedBatch, CheckedSequence, Compiled, KernelKey, Kernels,
        MergeArgs, Operand, Operation, Tiles,
    },
    hal::{
        DeviceError, DeviceInfo, Launch, View, ViewMut,
        cpu::{CpuProgram, CpuSource, HostBuffer},
    },
};

type Result<T = ()> = std::result::Result<T, DeviceError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    WindowOffByOne,
    CausalityDropped,
    SinkCountedPerSplit,
    NanFromTheLastPage,
    WrongKvHead,
    RowLeftUnwritten,
    DependsOnBatchMates,
    WritesBetweenRows,
    IgnoresTheTokenStride,
    AppendIgnoresTheScale,
    MergeDropsAState,
    Panics,
    RefusesSoftcap,
}

pub struct Faulty {
    cpu: Cpu,
    fault: Fault,
}

pub fn runtime(fault: Fault) -> Runtime<Faulty> {
    Runtime::new(Faulty { cpu: Cpu::builder().threads(1).build().unwrap(), fault })
}

pub struct FaultySource(CpuSource);

impl Device for Faulty {
    type Source = FaultySource;
    type Program = CpuProgram;
    type Memory = [u8];
    type Buffer = HostBuffer;
    type Limits = ();

    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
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
    on_cpu: <CpuSource as Kernels<Cpu>>::Plan,
}

fn on_cpu(programs: &[Compiled<Faulty>]) -> Vec<Compiled<Cpu>> {
    programs.iter().map(|compiled| Compiled::new(compiled.key, compiled.program.clone())).collect()
}

impl Kernels<Faulty> for FaultySource {
    type Plan = Plan;

    fn keys(
        device: &Faulty,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>> {
        if device.fault == Fault::RefusesSoftcap && spec.softcap {
            return Err(DeviceError::Unsupported("there is no tanh".into()));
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
        Ok(Plan { spec: *spec, batch: CheckedBatch::default(), on_cpu })
    }

    fn lower(_: &Faulty, plan: &mut Plan, batch: &CheckedBatch) -> Result {
        plan.batch = batch.clone();
        Ok(())
    }

    fn plan_bytes(_: &Plan) -> usize {
        0
    }

    unsafe fn attend(device: &Faulty, plan: &mut Plan, mut args: AttendArgs<'_, [u8]>) -> Result {
        let mut alone = plan.batch.clone();
        for sequence in &plan.batch.sequences {
            (alone.sequences, alone.mask) = (vec![sequence.clone()], plan.batch.mask);
            device.spoil_batch(&mut alone);
            CpuSource::lower(&device.cpu, &mut plan.on_cpu, &alone)?;

            let sinks = args.sinks.map(|sinks| device.sinks(sinks.bytes(), sequence));
            let mut spoilt = reborrow(&mut args);
            spoilt.sinks = sinks.as_deref().map(View::new);
            device.spoil_args(&mut spoilt, &plan.batch);
            // SAFETY: the caller vouches for the originals, and each fault only shortens a
            // sequence, lowers a stride or changes a number, so no access reaches further.
            unsafe { CpuSource::attend(&device.cpu, &mut plan.on_cpu, spoilt) }?;
            device.spoil_out(&mut args, plan, sequence);
        }
        Ok(())
    }

    unsafe fn append(
        device: &Faulty,
        programs: &[Compiled<Faulty>],
        mut args: AppendArgs<'_, [u8]>,
    ) -> Result {
        if device.fault == Fault::AppendIgnoresTheScale {
            args.scale = 1.0;
        }
        // SAFETY: the contract is the caller's, and the scale is still positive.
        unsafe { CpuSource::append(&device.cpu, &on_cpu(programs), args) }
    }

    unsafe fn merge(
        device: &Faulty,
        programs: &[Compiled<Faulty>],
        mut args: MergeArgs<'_, [u8]>,
    ) -> Result {
        if device.fault == Fault::MergeDropsAState && args.outs.shape[0] > 2 {
            (args.outs.shape[0], args.lses.shape[0]) = (2, 2);
        }
        // SAFETY: the contract is the caller's, and fewer states reach no further.
        unsafe { CpuSource::merge(&device.cpu, &on_cpu(programs), args) }
    }
}

impl Faulty {
    fn spoil_batch(&self, alone: &mut CheckedBatch) {
        let (mask, sequence) = (&mut alone.mask, &mut alone.sequences[0]);
        match self.fault {
            Fault::WindowOffByOne => mask.window_left = mask.window_left.map(|n| n.max(1) - 1),
            Fault::CausalityDropped if mask.causal => {
                (mask.causal, sequence.keys.len) = (false, sequence.visible.end);
            }
            // The row that is alone in a last tile of 16.
            Fault::RowLeftUnwritten
                if sequence.queries.len > 1 && sequence.queries.len % 16 == 1 =>
            {
                sequence.queries.len -= 1;
            }
            Fault::Panics => assert!(sequence.keys.len < 100, "a tile overflowed"),
            _ => {}
        }
    }

    /// Counting a sink once for each split of 512 keys adds the log of their number to it.
    fn sinks(&self, sinks: &[u8], sequence: &CheckedSequence) -> HostBuffer {
        let counted = self.fault == Fault::SinkCountedPerSplit;
        let times = if counted { sequence.visible.len().div_ceil(512).max(1) } else { 1 };
        let mut spoilt = self.cpu.alloc(sinks.len()).unwrap();
        for (to, &from) in spoilt.as_chunks_mut().0.iter_mut().zip(sinks.as_chunks().0) {
            *to = (f32::from_le_bytes(from) + (times as f32).ln()).to_le_bytes();
        }
        spoilt
    }

    fn spoil_args(&self, args: &mut AttendArgs<'_, [u8]>, batch: &CheckedBatch) {
        match self.fault {
            Fault::WrongKvHead => (args.k.strides[2], args.v.strides[2]) = (0, 0),
            // A change in the last bits, as another order of summing would make.
            Fault::DependsOnBatchMates if batch.sequences.len() > 1 => {
                args.scale *= 1.0 + f32::EPSILON;
            }
            Fault::IgnoresTheTokenStride => {
                args.q.strides[1] = args.q.strides[1].min(args.q.shape[2] * args.q.shape[3]);
            }
            _ => {}
        }
    }

    fn spoil_out(&self, args: &mut AttendArgs<'_, [u8]>, plan: &Plan, sequence: &CheckedSequence) {
        let (queries, size) = (sequence.queries, plan.spec.dtype.size());
        let Some(last_query) = queries.len.checked_sub(1) else { return };
        let [row_stride, token_stride, _] = args.out.strides;
        let last_row =
            (queries.row * row_stride + (queries.start + last_query) * token_stride) * size;
        let (out, row_bytes) = (args.out.view.bytes_mut(), plan.spec.v_head_dim * size);
        match self.fault {
            // A weight of zero on the page's last slot, where that slot should have been skipped.
            Fault::NanFromTheLastPage if last_slot_is_nan(&args.v, plan, sequence) => {
                out[last_row..][..size].fill(0xFF);
            }
            Fault::WritesBetweenRows if args.out.strides[2] * size > row_bytes => {
                out[last_row + row_bytes] = 0;
            }
            _ => {}
        }
    }
}

fn last_slot_is_nan(v: &Operand<View<'_>>, plan: &Plan, sequence: &CheckedSequence) -> bool {
    let Some(&page) = plan.batch.pages[sequence.pages.clone()].last() else { return false };
    let dtype = plan.spec.v_dtype;
    let element = page as usize * v.strides[0] + (v.shape[1] - 1) * v.strides[1];
    dtype.decode_all(&v.view.bytes()[element * dtype.size()..][..dtype.size()])[0].is_nan()
}

fn reborrow<'a>(args: &'a mut AttendArgs<'_, [u8]>) -> AttendArgs<'a, [u8]> {
    let output = |Operand { view, shape, strides }: &'a mut Operand<ViewMut<'_>>| Operand {
        view: view.reborrow(),
        shape: *shape,
        strides: *strides,
    };
    let mut copy = AttendArgs::new([args.q, args.k, args.v], output(&mut args.out));
    copy.lse = args.lse.as_mut().map(output);
    (copy.scale, copy.v_scale, copy.softcap) = (args.scale, args.v_scale, args.softcap);
    (copy.sinks, copy.alibi_slopes) = (args.sinks, args.alibi_slopes);
    (copy.mask, copy.bias) = (args.mask, args.bias);
    copy
}
