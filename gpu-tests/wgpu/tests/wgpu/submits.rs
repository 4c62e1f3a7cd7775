//! How work reaches the queue: in few submits, in order, and in short dispatches.

use heedful::{
    AppendPlan, AppendTensors, Attention, Batch, DType, Device, DeviceTensor, Error, Inputs,
    KvCache, KvLayout, Mask, Plan, Runtime, Sequence, Spec,
    hal::{
        DeviceError,
        wgpu::{Wgpu, v31},
    },
};

use crate::{Outcome, devices, watched::Watched};

const LAYERS: usize = 3;
const SHAPE: [usize; 3] = [3, 1, 4];

/// A decode and a prefill, in layers that share one cache. Each layer's values are all its number.
struct Layers {
    plan: Plan<Wgpu>,
    append: AppendPlan<Wgpu>,
    cache: KvCache<Wgpu>,
    layers: Vec<[DeviceTensor<Wgpu>; 2]>,
}

impl Layers {
    fn new(runtime: &Runtime<Wgpu>) -> Outcome<Self> {
        let attention = Attention::new(runtime, Spec::new(1, 1, 4, DType::F32).paged(2))?;
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(1, 1), [0]);
        batch.push_paged(Sequence::new(2, 2), [1]);
        let filled =
            |value| DeviceTensor::from_f32(runtime.device(), DType::F32, &SHAPE, &[value; 12]);
        let layers = (1..=LAYERS).map(|layer| Ok([filled(layer as f32)?, filled(0.0)?]));
        Ok(Self {
            plan: attention.plan(&batch, Mask::causal())?,
            append: attention.plan_append(&[0, 2, 3])?,
            cache: KvCache::new(&attention, 2, KvLayout::TokenMajor)?,
            layers: layers.collect::<Result<_, Error>>()?,
        })
    }

    fn run(&mut self, layer: usize) -> Result<(), Error> {
        let [qkv, out] = &mut self.layers[layer];
        self.cache.append(&self.append, qkv.view(), qkv.view())?;
        self.plan.run(self.cache.inputs(qkv.view())?, out.view_mut())
    }

    fn assert_done(&self, device: &Wgpu) -> Outcome {
        for [values, out] in &self.layers {
            assert_eq!(out.to_f32(device)?, values.to_f32(device)?);
        }
        Ok(())
    }
}

pub fn a_layer_is_one_submit_and_so_can_a_step_be() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let (device, mut step) = (runtime.device(), Layers::new(&runtime)?);
    let before = device.submits();
    (0..LAYERS).try_for_each(|layer| step.run(layer))?;
    assert_eq!(device.submits() - before, LAYERS as u64);
    step.assert_done(device)?;

    let (mut step, before) = (Layers::new(&runtime)?, device.submits());
    // So many launches outgrow the room that their parameters start with.
    device.in_one_submit(|| (0..30 * LAYERS).try_for_each(|layer| step.run(layer % LAYERS)))?;
    assert_eq!(device.submits() - before, 1);
    step.assert_done(device)
}

pub fn a_step_can_be_recorded_among_the_callers_commands() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let (device, mut step) = (runtime.device(), Layers::new(&runtime)?);
    let (handle, queue) = v31::handles(device);
    let (mut encoder, before) =
        (handle.create_command_encoder(&Default::default()), device.submits());
    for layer in 0..LAYERS {
        v31::record(device, &mut encoder, || step.run(layer))?;
    }
    assert_eq!(step.layers[0][1].to_f32(device)?, [0.0; 12]);
    queue.submit([encoder.finish()]);
    assert_eq!(device.submits(), before);
    step.assert_done(device)
}

pub fn an_append_waits_only_while_no_one_else_has_the_queue() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let (device, Layers { append, mut cache, layers, .. }) =
        (runtime.device(), Layers::new(&runtime)?);
    let (new, before) = (layers[0][0].view(), device.submits());
    cache.append(&append, new, new)?;
    assert_eq!(device.submits(), before);
    v31::handles(device);
    assert_eq!(device.submits(), before + 1);
    let mut keys = DeviceTensor::zeros(device, DType::F32, &[2, 2, 1, 4])?;
    append.write(AppendTensors::new(new, keys.view_mut()), None)?;
    assert_eq!(device.submits(), before + 2);
    Ok(())
}

pub fn a_recording_refuses_what_would_overtake_it() -> Outcome {
    let device = devices::best()?;
    let message = "a wait cannot be part of a recording: plan and upload before it, and read after";
    assert_eq!(device.in_one_submit(|| device.sync()).unwrap_err().to_string(), message);
    let nested = device.in_one_submit(|| device.in_one_submit(|| Ok(())));
    assert!(matches!(nested, Err(DeviceError::Invalid(_))));
    let on_another_thread = || std::thread::scope(|scope| scope.spawn(|| device.sync()).join());
    device.in_one_submit(|| on_another_thread().expect("a wait does not panic"))?;
    Ok(device.sync()?)
}

pub fn a_refill_is_refused_while_recorded_work_waits() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let (device, mut step) = (runtime.device(), Layers::new(&runtime)?);
    let (handle, queue) = v31::handles(device);
    let mut other = Batch::new();
    other.push_paged(Sequence::new(1, 1), [1]);
    let mut encoder = handle.create_command_encoder(&Default::default());
    v31::record(device, &mut encoder, || (0..LAYERS).try_for_each(|layer| step.run(layer)))?;
    let commands = encoder.finish();
    for refilled in [step.plan.refill(&other), step.append.refill(&[1, -1, -1])] {
        let error = refilled.unwrap_err().to_string();
        assert!(error.contains("recorded work still waits"), "{error}");
    }
    // Other memory may be written meanwhile.
    let mut next = Layers::new(&runtime)?;
    queue.submit([commands]);
    step.plan.refill(&other)?;
    step.assert_done(device)?;

    let mut dropped = handle.create_command_encoder(&Default::default());
    v31::record(device, &mut dropped, || next.run(0))?;
    drop(dropped);
    Ok(next.plan.refill(&other)?)
}

pub fn no_dispatch_is_long_enough_for_a_watchdog() -> Outcome {
    let (tokens, heads, dim) = (8192, 8, 128);
    let runtime = devices::runtime(Watched::dry(devices::best()?));
    let zeros = |heads| DeviceTensor::zeros(runtime.device(), DType::F16, &[tokens, heads, dim]);
    let (q, kv, mut out) = (zeros(heads)?, zeros(1)?, zeros(heads)?);
    let attention = Attention::new(&runtime, Spec::new(heads, 1, dim, DType::F16))?;
    let mut plan = attention.plan(&Batch::packed([tokens]), Mask::full())?;
    plan.run(Inputs::new(q.view(), kv.view(), kv.view()), out.view_mut())?;

    // With no mask, all workgroups do the same amount.
    let grids = runtime.device().take_main_grids();
    let flops_each = 4 * tokens * tokens * heads * dim / grids.iter().sum::<usize>();
    assert!(grids.iter().all(|groups| groups * flops_each < 35_000_000_000), "{grids:?}");
    Ok(())
}
