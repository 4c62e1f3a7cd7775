//! Opens a cuda device.

use super::Task;
use crate::{
    Options,
    failure::{Failure, Outcome, Status},
};

pub fn dispatch(_index: usize, _task: impl Task, _options: &Options) -> Outcome {
    Err(Failure::new(Status::Unavailable, "the cuda device is not written yet"))
}
