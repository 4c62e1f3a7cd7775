//! `heedful exec`, from a copy of the command that is installed in a folder of its own.

use std::{fs, os::unix::process::ExitStatusExt, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::folder::Ran;

struct Install(TempDir);

impl Install {
    fn new(prefix: &str) -> Self {
        let folder = TempDir::with_prefix_in(prefix, env!("CARGO_TARGET_TMPDIR")).unwrap();
        ["bin", "lib"].iter().for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
        fs::hard_link(env!("CARGO_BIN_EXE_heedful"), folder.path().join("bin/heedful")).unwrap();
        Self(folder)
    }

    /// Any shared library stands in for ours.
    fn add_library(&self, name: &str) -> PathBuf {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let real = maps.split_whitespace().find(|word| word.contains("/libgcc_s.so")).unwrap();
        let path = self.0.path().canonicalize().unwrap().join(name);
        fs::copy(real, &path).unwrap();
        path
    }

    fn heedful(&self) -> Command {
        let mut command = Command::new(self.0.path().join("bin/heedful"));
        command.env_remove("LD_PRELOAD").env_remove("HEEDFUL_GGML_LIBRARY");
        command
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = self.heedful();
        command.args(["exec", "--", "sh", "-c", script]);
        command
    }
}

#[test]
fn the_library_is_found_wherever_it_is_installed_and_reaches_child_processes() {
    for (prefix, name) in [("a", "bin/libggml_heedful.so"), ("a b", "lib/libggml-heedful.so")] {
        let install = Install::new(prefix);
        let library = install.add_library(name);
        let maps = Ran::of(&mut install.shell("cd /; cat /proc/self/maps")).stdout;
        assert!(maps.contains(library.to_str().unwrap()), "{name}");
    }
}

#[test]
fn an_existing_preload_stays_first_and_ours_is_added_once() {
    let install = Install::new("a");
    let [theirs, ours] = ["theirs.so", "ours.so"].map(|name| install.add_library(name));
    let mut nested = install.heedful();
    nested.args(["--simd", "portable", "exec", "bin/heedful", "exec", "sh", "-c"]);
    nested.arg("echo $LD_PRELOAD $HEEDFUL_TORCH $HEEDFUL_VLLM $HEEDFUL_SIMD");
    nested.current_dir(&install.0).env("LD_PRELOAD", &theirs);
    let expected = format!("{}:{} 1 1 portable\n", theirs.display(), ours.display());
    let Ran { code, stdout, stderr } = Ran::of(nested.env("HEEDFUL_GGML_LIBRARY", "ours.so"));
    assert_eq!((code, stdout, stderr), (0, expected, "".into()));
}

#[test]
fn the_exit_status_and_signals_are_the_programs_own() {
    let install = Install::new("a");
    assert_eq!(Ran::of(&mut install.shell("exit 42")).code, 42);
    for (name, number) in [("TERM", 15), ("PIPE", 13)] {
        let output = install.shell(&format!("kill -{name} $$")).output().unwrap();
        assert_eq!(output.status.signal(), Some(number));
    }
    assert_eq!(Ran::of(install.heedful().args(["exec", "--", "/no/such/program"])).code, 127);
    assert_eq!(Ran::of(install.heedful().args(["exec", "--", "/"])).code, 126);
}

#[test]
fn a_missing_library_is_explained_and_a_flag_that_would_be_ignored_is_refused() {
    let install = Install::new("a");
    let Ran { code, stdout, stderr } = Ran::of(&mut install.shell("echo ran"));
    assert!(code == 0 && stdout == "ran\n" && stderr.contains("cargo build"), "{stderr}");
    let Ran { code, stdout, stderr } =
        Ran::of(install.shell("echo ran").env("HEEDFUL_GGML_LIBRARY", "x"));
    assert!(code == 2 && stdout.is_empty() && stderr.contains("cargo build"), "{stderr}");
    let Ran { code, stderr, .. } =
        Ran::of(install.heedful().args(["exec", "--threads", "2", "--", "true"]));
    assert!(code == 2 && stderr.contains("--threads"), "{stderr}");
}
