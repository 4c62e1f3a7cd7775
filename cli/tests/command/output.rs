//! Output that cannot be written is reported, and before the work where that can be known.

use std::fs::File;

use crate::folder::{Folder, Ran};

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

#[test]
fn a_full_stdout_fails_the_command() {
    for arguments in [
        "bench --keys 8 --seconds 0 --no-ceilings --json",
        "buckets --ladder linear:1,2,8",
        "--help",
    ] {
        let Ran { code, stderr, .. } =
            Ran::of(Folder::new().command(arguments).stdout(full_disk()));
        let times = stderr.matches("stdout cannot be written: No space left").count();
        assert_eq!((code, times), (2, 1), "{stderr}");
    }
}

#[test]
fn a_reader_that_has_gone_away_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        Ran::of(Folder::new().command("buckets --ladder linear:1,2,8").stdout(writer)).code,
        0
    );
}

#[test]
fn a_warning_to_a_full_stderr_does_not_stop_the_work() {
    let folder = Folder::with("other.json", r#"{"format_version": 0}"#);
    let mut command = folder.command("replay --requests 1 --dry-run --tuning other.json");
    assert_eq!(Ran::of(command.stderr(full_disk())).code, 0);
}

#[test]
fn an_unwritable_folder_is_found_before_the_work() {
    // Not even root can make a file there.
    let cause = "/proc/tuning.json: it cannot be written";
    Folder::new().assert_refused("tune --out /proc/tuning.json", cause);
}
