//! The `heedful` command: arguments and printing only.

#![forbid(unsafe_code)]

mod commands;
mod destination;
mod device;
mod failure;
mod output;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode};

use clap::Parser;
use commands::Command;
use device::DeviceName;
use heedful::SimdLevel;

/// Run, verify, benchmark and replay attention kernels.
#[derive(Parser)]
#[command(name = "heedful", version, after_help = failure::EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
struct Options {
    /// cpu, wgpu or cuda, with an optional :index
    #[arg(long, global = true, default_value = "cpu")]
    device: DeviceName,
    /// Host threads [default: one for each core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Force the CPU's SIMD level: portable, neon, avx2 or avx512
    #[arg(long, global = true, value_name = "LEVEL", env = "HEEDFUL_SIMD")]
    simd: Option<SimdLevel>,
    /// Use the tiles in a file that `heedful tune` wrote
    #[arg(long, global = true, value_name = "FILE")]
    tuning: Option<PathBuf>,
    /// Print JSON alone on stdout, one object a line
    #[arg(long, global = true)]
    json: bool,
}

/// Parses a count that must not be zero.
fn at_least_one(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "must be a whole number, at least 1")
}

fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_max_level(tracing_subscriber::filter::LevelFilter::WARN)
        .with_writer(std::io::stderr)
        // It would report a failure of stderr on stderr, and panic.
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    let outcome = match Cli::try_parse() {
        Ok(Cli { command, options }) => command.run(&options),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            output::record(help.print());
            Ok(())
        }
    };
    let mut failures =
        Vec::from_iter([outcome, output::check()].into_iter().filter_map(Result::err));
    failures.dedup();
    failures.iter().for_each(|failure| output::note(format_args!("error: {}", failure.message)));
    failures.first().map_or(ExitCode::SUCCESS, |failure| ExitCode::from(failure.status as u8))
}
