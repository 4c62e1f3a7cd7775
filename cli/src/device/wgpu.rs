//! Opens a wgpu device.

use heedful::hal::wgpu::Wgpu;

use super::{Task, start};
use crate::{Options, failure::Outcome};

pub fn dispatch(index: usize, task: impl Task, options: &Options) -> Outcome {
    start(Wgpu::builder().adapter(index).with_env()?.build()?, task, options)
}
