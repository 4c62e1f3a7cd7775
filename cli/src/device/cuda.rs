//! Opens a CUDA device.

use heedful::hal::cuda::Cuda;

use super::{Task, start};
use crate::{Options, failure::Outcome};

pub fn dispatch(index: usize, task: impl Task, options: &Options) -> Outcome {
    start(Cuda::builder().index(index).build()?, task, options)
}
