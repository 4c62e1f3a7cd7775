//! The `heedful` command, run as a user would run it.

mod bench;
mod cases;
#[cfg(target_os = "linux")]
mod exec;
mod folder;
mod inspect;
mod linear;
#[cfg(unix)]
mod manual;
#[cfg(target_os = "linux")]
mod output;
mod serving;
#[cfg(feature = "cuda")]
mod sources;
