//! `heedful bench`.

use crate::{
    Options,
    failure::{Failure, Outcome, Status},
};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _options: &Options) -> Outcome {
    Err(Failure::new(Status::Unavailable, "bench is not written yet"))
}
