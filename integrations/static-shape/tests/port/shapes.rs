//! The device is as strict about shapes, and as costly in padding, as the hardware it stands for.

use heedful::{
    Attention, Batch, Bucket, DType, Device, Inputs, Mask, Runtime, Spec, Tensor, TensorMut,
    backend::{KernelKey, Kernels, Role},
    hal::{DeviceError, Launch, View},
};
use heedful_static_shape::{Graph, StaticShape};

fn spec() -> Spec {
    Spec::new(1, 1, 2, DType::F32)
}

#[test]
fn every_axis_of_the_bucket_is_compiled_in() {
    // The self-check has programs and launches of its own.
    let runtime = Runtime::new(StaticShape::new()).with_self_check(false);
    let attention = Attention::new(&runtime, spec()).unwrap();
    let compiles_after = |[seqs, tokens, query_len, keys]: [usize; 4], len| {
        let bucket = Bucket::new(seqs, tokens, query_len, keys);
        attention.plan_in(bucket, &Batch::packed([len]), Mask::causal()).unwrap();
        runtime.device().compiles()
    };
    let buckets = [[1, 8, 4, 8], [2, 8, 4, 8], [1, 9, 4, 8], [1, 8, 5, 8], [1, 8, 4, 9]];
    assert_eq!(buckets.map(|bucket| compiles_after(bucket, 4)), [1, 2, 3, 4, 5]);
    assert_eq!(buckets.map(|bucket| compiles_after(bucket, 3)), [5; 5]);
}

#[test]
fn a_launch_of_another_shape_is_refused() {
    let device = StaticShape::new();
    let key =
        KernelKey::new(Role::AppendKeys, spec().paged(4)).with_bucket(Bucket::new(0, 8, 0, 0));
    let graph = device.compile(&Graph::source(&device, &key).unwrap()).unwrap();
    let skipped_slots = [0xff; 72];
    for (grid, slots) in [([7, 1, 1], 8), ([9, 1, 1], 8), ([8, 1, 1], 7), ([8, 1, 1], 9)] {
        let inputs = [View::new(&skipped_slots[..slots * 8])];
        // SAFETY: every slot is skipped, so the program would touch nothing.
        let refusal = unsafe { device.launch(&graph, Launch::new(grid, &inputs, &mut [], &0u8)) };
        let Err(DeviceError::Invalid(message)) = refusal else { panic!("{refusal:?}") };
        assert!(message.ends_with("was compiled for [8, 1, 1] and [64]"), "{message}");
    }
}

#[test]
fn padding_changes_the_price_and_not_the_result() {
    let run = |bucket| {
        let runtime = Runtime::new(StaticShape::new()).with_self_check(false);
        let attention = Attention::new(&runtime, spec()).unwrap();
        let mut plan = attention.plan_in(bucket, &Batch::packed([3]), Mask::causal()).unwrap();
        let (values, mut out) = ([0.5f32, -1.0, 2.0, 0.25, 1.0, 3.0], [0f32; 6]);
        let x = Tensor::from_slice(&values, &[3, 1, 2]).unwrap();
        plan.run(Inputs::new(x, x, x), TensorMut::from_slice(&mut out, &[3, 1, 2]).unwrap())
            .unwrap();
        (out, runtime.device().pairs_paid())
    };
    let (tight, loose) = (run(Bucket::new(1, 3, 3, 3)), run(Bucket::new(2, 512, 512, 512)));
    assert_eq!(tight.0, loose.0);
    assert_eq!(tight.0[..2], [0.5, -1.0]);
    // Every block of 128 keys meets `query_len` queries, and each sequence adds a block.
    assert_eq!([tight.1, loose.1], [3 * 128, 512 * (4 + 2) * 128]);
}
