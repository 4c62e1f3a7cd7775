//! Output that cannot be written is reported, and before the work where that can be known.

#![cfg(target_os = "linux")]

use std::{
    fs::File,
    process::{Command, Output, Stdio},
};

fn heedful(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heedful"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released"));
    command.args(arguments.split(' '));
    command
}

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), message.matches(cause).count()), (Some(2), 1), "{message}");
}

#[test]
fn a_full_stdout_fails_the_command() {
    for arguments in [
        "bench workloads-0.1.json --seconds 0 --no-ceilings --json",
        "buckets --ladder linear:1,2,8",
        "--help",
    ] {
        let output = heedful(arguments).stdout(full_disk()).output().unwrap();
        assert_fails(&output, "stdout cannot be written: No space left");
    }
}

#[test]
fn a_reader_that_has_gone_away_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(heedful("buckets --ladder linear:1,2,8").stdout(writer).status().unwrap().success());
}

#[test]
fn a_warning_to_a_full_stderr_does_not_stop_the_work() {
    let other_format = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&other_format, r#"{"format_version": 0}"#).unwrap();
    let mut command = heedful("replay --requests 1 --dry-run --tuning");
    let status =
        command.arg(other_format.path()).stdout(Stdio::null()).stderr(full_disk()).status();
    assert_eq!(status.unwrap().code(), Some(0));
}

#[test]
fn an_unwritable_folder_is_found_before_the_work() {
    // Not even root can make a file there.
    let output = heedful("tune --out /proc/tuning.json").output().unwrap();
    assert_fails(&output, "/proc/tuning.json: it cannot be written");
    assert!(output.stdout.is_empty());
}
