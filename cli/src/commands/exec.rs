//! `heedful exec`: runs a program with Heedful switched on in ggml, PyTorch and vLLM.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Options,
    failure::{Failure, Outcome, Status, refuse},
    output,
};

const LIBRARY_VARIABLE: &str = "HEEDFUL_GGML_LIBRARY";
/// As it is installed, and as cargo builds it.
const LIBRARY_NAMES: [&str; 2] = ["libggml-heedful.so", "libggml_heedful.so"];

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let common = <Options as clap::Args>::augment_args(clap::Command::new("common"));
    let given = common.get_arguments().filter(|flag| options.is_given(flag.get_id().as_str()));
    if let Some(flag) =
        given.filter_map(clap::Arg::get_long).find(|it| !["simd", "products"].contains(it))
    {
        return refuse(format!("--{flag} is not for exec: the program makes that choice itself"));
    }
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env("HEEDFUL_TORCH", "1").env("HEEDFUL_VLLM", "1");
    command.envs(options.simd.map(|level| ("HEEDFUL_SIMD", level.to_string())));
    command.envs(options.products.map(|format| ("HEEDFUL_PRODUCTS", format.to_string())));
    match library() {
        Ok(path) => preload(&mut command, &path)?,
        // A Python program needs no library, so it is still worth running.
        Err(Failure { status: Status::Unavailable, message }) => {
            output::note(format_args!("warning: ggml will keep its own attention: {message}"));
        }
        Err(failure) => return Err(failure),
    }

    let error = become_program(&mut command);
    let status =
        if error.kind() == ErrorKind::NotFound { Status::NoProgram } else { Status::NotRunnable };
    Err(Failure::new(status, format!("{} cannot be run: {error}", args.command[0].display())))
}

/// The library's absolute path, since the program may change its folder before it starts others.
fn library() -> Outcome<PathBuf> {
    let missing = |message| Failure::new(Status::Unavailable, message);
    if !cfg!(target_os = "linux") {
        return Err(missing("Heedful's library for it runs only on Linux".into()));
    }
    let existing = |path: PathBuf| path.canonicalize().ok().filter(|path| path.is_file());
    let way_out = "`cargo build --release` in Heedful's source puts it beside the command, and \
                   Heedful's Python wheel comes with both";
    if let Some(stated) = env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        let message = format!("{LIBRARY_VARIABLE} is {stated:?}, which is no file. {way_out}");
        return existing(stated.into()).ok_or_else(|| Failure::new(Status::BadInput, message));
    }
    let own = env::current_exe().map_err(|error| missing(error.to_string()))?;
    let beside = own.parent().unwrap_or(&own);
    let folders = [beside.to_owned(), beside.join("../lib")];
    let mut places = folders.iter().flat_map(|folder| LIBRARY_NAMES.map(|name| folder.join(name)));
    places.find_map(existing).ok_or_else(|| {
        let (name, beside) = (LIBRARY_NAMES[0], beside.display());
        missing(format!(
            "{name} is not in {beside} or in ../lib. {way_out}. {LIBRARY_VARIABLE} can give its path"
        ))
    })
}

fn preload(command: &mut Command, library: &Path) -> Outcome {
    let holds = |path: &OsStr, marks: &[char]| path.to_string_lossy().contains(marks);
    let (folder, name) = (library.parent().unwrap_or(library), library.file_name());
    let name = name.unwrap_or_default();
    // The loader cuts LD_PRELOAD at spaces and colons, but its search path only at colons.
    if !holds(library.as_os_str(), &[' ', ':']) {
        append(command, "LD_PRELOAD", library.as_os_str());
    } else if !holds(folder.as_os_str(), &[':', ';']) && !holds(name, &[' ', ':']) {
        append(command, "LD_LIBRARY_PATH", folder.as_os_str());
        append(command, "LD_PRELOAD", name);
    } else {
        return refuse(format!("the loader cannot take the path {library:?}: move the library"));
    }
    Ok(())
}

/// Ours goes last, since an allocator or a sanitizer that is already there must stay first.
fn append(command: &mut Command, variable: &str, entry: &OsStr) {
    let mut list = env::var_os(variable).unwrap_or_default();
    if !env::split_paths(&list).any(|known| known == entry) {
        list.push(if list.is_empty() { "" } else { ":" });
        list.push(entry);
    }
    command.env(variable, list);
}

/// Returns only if the program cannot start. It takes over this process, and so its signals too.
fn become_program(command: &mut Command) -> io::Error {
    #[cfg(unix)]
    return std::os::unix::process::CommandExt::exec(command);
    #[cfg(not(unix))]
    match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    }
}
