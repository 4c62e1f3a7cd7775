//! The delta rule and its convolution, in place and on their detour through scratch memory.

use heedful::{
    DType, Device, DeviceTensor, Tensor, TensorMut,
    hal::{View, ViewMut, wgpu::v31},
    linear::{DeltaInputs, DeltaRule, DeltaSpec, Gate, Recurrence, StateBatch, StateSequence},
};
use heedful_conformance::Suite;

use crate::{
    Outcome,
    attention::passes,
    devices,
    linear::{self, Loaded, Tested, awkward_conv, awkward_delta, batch, results},
    watched::Watched,
};

/// Nine specs meet every option.
pub fn the_suite_passes() -> Outcome {
    passes(Suite::new().only("linear attention").cases(9).cases_per_spec(4), devices::best()?)
}

pub fn heads_and_widths_of_every_size_agree_with_the_cpu() -> Outcome {
    linear::heads_and_widths_of_every_size_agree_with_the_cpu(&devices::runtime(devices::least()?))
}

/// The pool, the inputs and the output each take several bindings, and several buffers.
pub fn small_bindings_change_no_bit() -> Outcome {
    let roomy = devices::runtime(devices::least()?);
    let [small, smaller] =
        [48 << 10, 16 << 10].map(|bytes| devices::cramped(bytes).map(devices::runtime));
    let delta = DeltaSpec { gate: Gate::Channel, ..awkward_delta() };
    assert!(results(&small?, delta, false)? == results(&roomy, delta, false)?);
    assert!(results(&smaller?, awkward_conv(), false)? == results(&roomy, awkward_conv(), false)?);
    Ok(())
}

pub fn the_output_may_share_a_buffer_with_an_input() -> Outcome {
    let (runtime, spec) = (devices::runtime(devices::least()?), awkward_conv());
    let (device, mut layer) = (runtime.device(), Loaded::new(runtime.device(), spec)?);
    let [x, out] = [&layer.inputs[0], &layer.outputs[0]].map(|tensor| tensor.to_bytes(device));
    let (bytes, buffer) = ([x?, out?].concat(), devices::callers_buffer(device, 1 << 20));
    let (read, mut written) =
        (v31::adopt_buffers([buffer.clone()])?, v31::adopt_buffers([buffer])?);
    device.write(ViewMut::new(&mut written).slice(0..bytes.len())?, &bytes)?;

    let (shape, second) = ([linear::TOKENS, spec.channels], bytes.len() / 2..bytes.len());
    let x = Tensor::new(View::new(&read), spec.dtype, &shape)?;
    let out =
        TensorMut::new(ViewMut::new(&mut written).slice(second.clone())?, spec.dtype, &shape)?;
    let inputs = [x, layer.inputs[1].view(), layer.inputs[2].view()];
    let mut plan = Recurrence::new(&runtime, spec)?.plan(&batch())?;
    spec.run(&mut plan, &inputs, None, [out, layer.outputs[1].view_mut()])?;

    let mut found = vec![0; second.len()];
    device.read(View::new(&read).slice(second)?, &mut found)?;
    let out = DeviceTensor::from_bytes(device, spec.dtype, &shape, &found)?.to_f32(device)?;
    assert!([out, layer.outputs[1].to_f32(device)?] == results(&runtime, spec, false)?);
    Ok(())
}

pub fn a_step_is_one_launch_unless_a_watchdog_would_end_it() -> Outcome {
    let runtime = devices::runtime(Watched::dry(devices::best()?));
    let spec =
        DeltaSpec { gate: Gate::None, beta: false, ..DeltaSpec::new(1, 32, 256, 256, DType::F16) };
    let zeros = |dtype, shape: &[usize]| DeviceTensor::zeros(runtime.device(), dtype, shape);
    let (k, v) = (zeros(spec.dtype, &[5000, 1, 256])?, zeros(spec.dtype, &[5000, 32, 256])?);
    let (mut out, mut states) =
        (zeros(spec.dtype, &[5000, 32, 256])?, zeros(DType::F32, &[2, 32, 256, 256])?);
    let mut launches = |tokens| -> Outcome<usize> {
        let batch =
            StateBatch::from_iter([StateSequence::new(tokens, 0), StateSequence::new(1, 1)]);
        let inputs = DeltaInputs::new(k.view(), k.view(), v.view());
        DeltaRule::new(&runtime, spec)?.plan(&batch)?.run(
            inputs,
            out.view_mut(),
            states.view_mut(),
        )?;
        Ok(runtime.device().take_main_grids().len())
    };
    // 35 GFLOP are 2,048 of these tokens.
    assert_eq!(launches(2000)?, 1);
    assert!(launches(4999)? > 3);
    Ok(())
}
