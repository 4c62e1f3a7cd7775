//! A folder of inputs, in which commands run.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;
use tempfile::TempDir;

const HEEDFUL: &str = env!("CARGO_BIN_EXE_heedful");

pub struct Folder(TempDir);

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with(name: &str, contents: impl ToString) -> Self {
        let folder = Self::new();
        folder.write(name, contents);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl ToString) {
        fs::write(self.path(name), contents.to_string()).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn replace(&self, name: &str, old: &str, new: &str) {
        self.write(name, self.read(name).replace(old, new));
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(HEEDFUL);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// Runs a script, in which `$0` is the command.
    #[cfg(unix)]
    pub fn shell(&self, script: &str) -> Ran {
        Ran::of(Command::new("sh").current_dir(&self.0).args(["-c", script, HEEDFUL]))
    }

    /// The rows of a command that must succeed.
    #[track_caller]
    pub fn rows(&self, arguments: &str) -> Vec<Value> {
        let ran = self.run(&format!("{arguments} --json"));
        assert_eq!(ran.code, 0, "{arguments}: {}", ran.stderr);
        ran.rows()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let [row] = self.rows(arguments).try_into().unwrap();
        row
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, cause: &str) {
        let Ran { code, stdout, stderr } = self.run(arguments);
        assert_eq!((code, stdout.as_str()), (2, ""), "{arguments}: {stderr}");
        assert!(stderr.contains(cause), "{arguments}: {stderr}");
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    pub fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
