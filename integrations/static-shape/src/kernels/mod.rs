//! The second half of a port: which graphs a bucket needs, and how they are launched.

mod flat_plan;

pub use flat_plan::FlatPlan;
use heedful::{
    Bucket, Device, Mask, Spec,
    backend::{
        AppendArgs, AttendArgs, CheckedBatch, Compiled, KernelKey, Kernels, MergeArgs, Operation,
        Phase, Role, Slot, Tiles,
    },
    hal::{DeviceError, Launch, View},
};

use crate::{
    Graph, StaticShape,
    graph::Operator,
    hardware::{AttentionParams, Layout, MergeParams, ScatterParams},
};

type Result<T = ()> = std::result::Result<T, DeviceError>;

impl Kernels<StaticShape> for Graph {
    type Plan = FlatPlan;

    fn keys(
        _device: &StaticShape,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        _tiles: &Tiles,
    ) -> Result<Vec<KernelKey>> {
        let role = match operation {
            Operation::Attend => flat_plan::graph(spec, bucket).map(|_| Role::Prefill)?,
            Operation::AppendKeys => Role::AppendKeys,
            Operation::AppendValues => Role::AppendValues,
            Operation::Merge => Role::Merge,
            other => return Err(no_graph_for(other)),
        };
        // Every axis is static, so the whole bucket goes into the key.
        Ok(vec![KernelKey::new(role, *spec).with_bucket(*bucket)])
    }

    fn source(_device: &StaticShape, key: &KernelKey) -> Result<Self> {
        let KernelKey { role, spec, bucket, .. } = *key;
        let per_token = |operator, table_bytes| Self {
            operator,
            grid: [bucket.tokens as u32, 1, 1],
            table_bytes,
            pairs: 0,
        };
        let slot_bytes = bucket.tokens * size_of::<Slot>();
        let scatter = |to| per_token(Operator::Scatter { from: spec.dtype, to }, vec![slot_bytes]);
        Ok(match role {
            Role::Prefill => flat_plan::graph(&spec, &bucket)?,
            Role::AppendKeys => scatter(spec.k_dtype),
            Role::AppendValues => scatter(spec.v_dtype),
            Role::Merge => per_token(Operator::Merge(spec.dtype), Vec::new()),
            other => return Err(no_graph_for(other)),
        })
    }

    fn check_mask(device: &StaticShape, _: &Spec, mask: &Mask, phase: Phase) -> Result {
        let is_local = mask.window_left.or(mask.window_right).or(mask.chunk).is_some();
        if is_local && !device.limits().has_windows(phase) {
            let phase = if phase == Phase::Prefill { "prefill" } else { "decode" };
            let lack = format!("this device has no windows or chunks in {phase}");
            return Err(DeviceError::Unsupported(lack));
        }
        Ok(())
    }

    fn new_plan(
        device: &StaticShape,
        spec: &Spec,
        _bucket: &Bucket,
        mut programs: Vec<Compiled<StaticShape>>,
    ) -> Result<FlatPlan> {
        FlatPlan::new(device, spec, programs.remove(0).program)
    }

    fn lower(device: &StaticShape, plan: &mut FlatPlan, batch: &CheckedBatch) -> Result {
        plan.fill(device, batch)
    }

    fn plan_bytes(plan: &FlatPlan) -> usize {
        plan.tables().iter().map(|table| table.byte_len()).sum()
    }

    unsafe fn attend(
        device: &StaticShape,
        plan: &mut FlatPlan,
        args: AttendArgs<'_, [u8]>,
    ) -> Result {
        let AttendArgs { q, k, v, out, lse, mask, bias, .. } = args;
        let params = AttentionParams {
            qkv: [&q, &k, &v].map(Layout::of),
            out: Layout::of(&out),
            lse: lse.as_ref().map(Layout::of).unwrap_or_default(),
            mask: mask.as_ref().map(Layout::of).unwrap_or_default(),
            bias: bias.as_ref().map(Layout::of).unwrap_or_default(),
            scale: args.scale.into(),
            v_scale: args.v_scale.into(),
            softcap: args.softcap.unwrap_or_default().into(),
        };
        // An input that the spec turns off is bound as an empty view, and never read.
        let [sinks, slopes, mask, bias] =
            [args.sinks, args.alibi_slopes, mask.map(|m| m.view), bias.map(|b| b.view)]
                .map(|view| view.unwrap_or(View::new(&[])));
        let [queries, blocks] = plan.tables();
        let inputs = [queries, blocks, q.view, k.view, v.view, sinks, slopes, mask, bias];
        let outputs = match lse {
            Some(lse) => &mut [out.view, lse.view][..],
            None => &mut [out.view],
        };
        let graph = &plan.program;
        // SAFETY: the tables name only the batch's tokens and pages, which the caller promises
        // that the tensors hold, and no two queries share an output.
        unsafe { device.launch(graph, Launch::new(graph.grid, &inputs, outputs, &params)) }
    }

    unsafe fn append(
        device: &StaticShape,
        programs: &[Compiled<StaticShape>],
        args: AppendArgs<'_, [u8]>,
    ) -> Result {
        let AppendArgs { new, cache, slots, scale, .. } = args;
        let params =
            ScatterParams { new: Layout::of(&new), cache: Layout::of(&cache), scale: scale.into() };
        let grid = [(slots.byte_len() / size_of::<Slot>()) as u32, 1, 1];
        let (inputs, outputs) = ([slots, new.view], &mut [cache.view]);
        // SAFETY: the caller promises that the slots are distinct, and that the cache holds them.
        unsafe { device.launch(&programs[0].program, Launch::new(grid, &inputs, outputs, &params)) }
    }

    unsafe fn merge(
        device: &StaticShape,
        programs: &[Compiled<StaticShape>],
        args: MergeArgs<'_, [u8]>,
    ) -> Result {
        let MergeArgs { outs, lses, out, lse, .. } = args;
        let params = MergeParams {
            outs: Layout::of(&outs),
            lses: Layout::of(&lses),
            out: Layout::of(&out),
            lse: lse.as_ref().map(Layout::of).unwrap_or_default(),
        };
        let outputs = match lse {
            Some(lse) => &mut [out.view, lse.view][..],
            None => &mut [out.view],
        };
        let (graph, inputs) = (&programs[0].program, [outs.view, lses.view]);
        // SAFETY: the graph stays within the operands' own shapes, and writes each element once.
        unsafe { device.launch(graph, Launch::new(graph.grid, &inputs, outputs, &params)) }
    }
}

/// Heedful may gain operations, so a port must have an answer for those that it does not know.
fn no_graph_for(what: impl std::fmt::Debug) -> DeviceError {
    DeviceError::Unsupported(format!("this device has no graph for {what:?}"))
}
