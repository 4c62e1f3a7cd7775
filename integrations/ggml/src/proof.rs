//! Proving that a ggml means by an operator what we mean: both compute a small node.
//!
//! ggml's own builders change their arguments, and abort on any that they dislike. So the node is
//! put together here, in the form of a real one.

use std::{cell::Cell, ptr::NonNull};

use heedful::{Error, Result, ensure, f16};

use crate::{
    engine::Engine,
    host::{Host, Params, Scratch},
    operators::{Example, Fill, Operator},
    tensor::{F16, F32, I32, Node},
};

/// Older ggmls sum in f16. Any other meaning of an example is off by far more.
const TOLERANCE: f32 = 0.01;

#[derive(Clone, Copy)]
enum Witness {
    Absent,
    Waiting,
    Saw(Params, *const Node),
}

thread_local! {
    static WITNESS: Cell<Witness> = const { Cell::new(Witness::Absent) };
}

/// Whether this call comes from an example. If so, its arguments are noted.
///
/// # Safety
///
/// `params` is the first argument of one of ggml's operators.
pub unsafe fn witness(params: *const Params, node: *const Node) -> bool {
    let is_example = !matches!(WITNESS.get(), Witness::Absent);
    if is_example {
        // SAFETY: it lies on ggml's stack, and is only copied.
        WITNESS.set(Witness::Saw(unsafe { *params }, node));
    }
    is_example
}

/// `real` is the second argument of the host's first call.
pub fn prove<O: Operator>(host: &Host, real: &Node) -> Result<()> {
    ensure!(host.is_op(real, O::NAME), "{OTHER_ARGUMENTS}");
    for example in O::examples(host, real) {
        let scratch = host.scratch()?;
        let node = build(&scratch, real.op, &example)?;
        WITNESS.set(Witness::Waiting);
        // SAFETY: an operator's examples suit it.
        let computed = unsafe { scratch.compute(node) };
        let Witness::Saw(params, seen) = WITNESS.replace(Witness::Absent) else {
            return computed
                .and(Err(Error::Invalid("it computed a small node by some other way".into())));
        };
        computed?;
        ensure!(seen == node.as_ptr() && scratch.explains(&params), "{OTHER_ARGUMENTS}");

        // SAFETY: the node lives in `scratch`, and ggml has finished with it.
        let (node, theirs) = unsafe { (node.as_ref(), node.as_ref().output()?) };
        let mut ours = vec![f32::NAN; theirs.len()];
        O::run(host, Engine::of(1)?, node, &mut ours)?;
        let agree =
            ours.iter().zip(theirs).all(|(ours, theirs)| (ours - *theirs).abs() < TOLERANCE);
        ensure!(agree, "it gets other numbers from a small node. {WAY_OUT}");
    }
    Ok(())
}

const WAY_OUT: &str = "A later release of the program, or of Heedful, may mend that";
const OTHER_ARGUMENTS: &str =
    "its function takes other arguments, as it did until August 2025. Update the program";

fn build(scratch: &Scratch<'_>, op: u32, example: &Example) -> Result<NonNull<Node>> {
    let mut place = scratch.tensor(F32, example.result)?;
    // SAFETY: the host has just made it, and nothing else refers to it.
    let node = unsafe { place.as_mut() };
    node.op = op;
    node.op_params[..example.params.len()].copy_from_slice(&example.params);
    for (index, source) in example.sources.iter().enumerate() {
        if let Some((fill, ne)) = *source {
            node.src[index] = filled(scratch, fill, ne, index)?.as_ptr();
        }
    }
    Ok(place)
}

fn filled(scratch: &Scratch<'_>, fill: Fill, ne: [usize; 4], seed: usize) -> Result<NonNull<Node>> {
    let indices = 0..ne.iter().product();
    let wave = |index: usize| ((index * (index + 3) + 7 * seed) as f32).sin();
    let floats = |value: fn(f32) -> f32| {
        (F32, Vec::from_iter(indices.clone().flat_map(|index| value(wave(index)).to_ne_bytes())))
    };
    let (kind, bytes) = match fill {
        Fill::Floats => floats(|x| x),
        Fill::Small => floats(|x| x / 4.0),
        Fill::Negative => floats(|x| -x.abs()),
        Fill::Halves => (F16, indices.flat_map(|i| f16::from_f32(wave(i)).to_ne_bytes()).collect()),
        Fill::Cells(cells) => {
            (I32, indices.flat_map(|i| (i as i32 * 3 % cells).to_ne_bytes()).collect())
        }
    };
    let tensor = scratch.tensor(kind, ne)?;
    // SAFETY: the tensor is new and contiguous, and these are just its elements.
    unsafe { tensor.as_ref().data.copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(tensor)
}
