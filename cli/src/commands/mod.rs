//! The subcommands, one to a file.

mod bench;
mod buckets;
mod devices;
mod exec;
mod inspect;
mod replay;
mod run;
mod sources;
mod tune;
mod verify;

use crate::{
    Options,
    failure::{Outcome, refuse},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a program with Heedful switched on in ggml, PyTorch and vLLM
    Exec(exec::Args),
    /// List the devices and their limits, and say why a missing one is missing
    Devices,
    /// Run case files, and compare with their expected values
    Run(run::Args),
    /// Check, then time, attention workloads
    Bench(bench::Args),
    /// Run the conformance suite
    Verify(verify::Args),
    /// Show each layer's attention in a model, and whether the device can serve it
    Inspect(inspect::Args),
    /// Make a ladder of bucket sizes, or fit one to a trace
    Buckets(buckets::Args),
    /// Serve a request trace with continuous batching
    Replay(replay::Args),
    /// Time tile choices and store the best
    Tune(tune::Args),
    /// Write the source of each program that a GPU would compile for some workloads
    Sources(sources::Args),
}

impl Command {
    pub fn run(self, options: &Options) -> Outcome {
        if options.threads.len() > 1 && !matches!(self, Self::Bench(_)) {
            return refuse("--threads is a list, which only bench takes");
        }
        match self {
            Self::Exec(args) => exec::run(args, options),
            Self::Devices => devices::run(options),
            Self::Run(args) => run::run(args, options),
            Self::Bench(args) => bench::run(args, options),
            Self::Verify(args) => verify::run(args, options),
            Self::Inspect(args) => inspect::run(args, options),
            Self::Buckets(args) => buckets::run(args, options),
            Self::Replay(args) => replay::run(args, options),
            Self::Tune(args) => tune::run(args, options),
            Self::Sources(args) => sources::run(args, options),
        }
    }
}
