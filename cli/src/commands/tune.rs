//! `heedful tune`.

use crate::{
    Options,
    failure::{Failure, Outcome, Status},
};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _options: &Options) -> Outcome {
    Err(Failure::new(Status::Unavailable, "tune is not written yet"))
}

/// The runtime that `--tuning` asks for.
pub fn apply<D: heedful::Backend>(
    _runtime: &heedful::Runtime<D>,
    _path: &std::path::Path,
) -> Outcome<heedful::Runtime<D>> {
    Err(Failure::new(Status::Unavailable, "tuning is not written yet"))
}
