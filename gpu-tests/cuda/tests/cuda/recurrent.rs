//! The delta rule and its convolution.

use heedful::{
    Bucket,
    linear::{Recurrence, StateBatch},
};

use crate::{
    Outcome,
    linear::{self, Loaded, TOKENS, Tested, awkward_conv, awkward_delta, batch, results},
    runtime,
};

pub fn heads_and_widths_of_every_size_agree_with_the_cpu() -> Outcome {
    linear::heads_and_widths_of_every_size_agree_with_the_cpu(&runtime()?)
}

fn check_replay(spec: impl Tested) -> Outcome {
    let (runtime, bucket) = (runtime()?, Bucket::new(9, TOKENS, TOKENS, TOKENS));
    let (cuda, mut layer) = (runtime.device(), Loaded::new(runtime.device(), spec)?);
    let mut plan = Recurrence::new(&runtime, spec)?.plan_in(bucket, &StateBatch::new())?;
    let mut graph = cuda.capture(|| layer.run(&mut plan, None))?;
    plan.refill(&batch())?;
    // SAFETY: the plan and the tensors are alive, and the batch's tokens and slots lie in them.
    unsafe { graph.replay() }?;
    assert!(layer.results(cuda)? == results(&runtime, spec, false)?);
    Ok(())
}

pub fn a_captured_layer_replays_with_another_batch() -> Outcome {
    check_replay(awkward_delta())?;
    check_replay(awkward_conv())
}
