//! Checks where a command will write, before it does any work.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use heedful::{Error, check_writable};

use crate::failure::Outcome;

const MAX_STEM_LEN: usize = 100;

/// Refuses an `output` that could not be written, or that would replace one of `inputs`.
pub fn check(output: Option<&Path>, inputs: &[&Option<PathBuf>]) -> Outcome {
    let Some(output) = output else { return Ok(()) };
    let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
    let is_input = |real: PathBuf| {
        let mut inputs = inputs.iter().copied().flatten();
        // A model may be given as its folder.
        inputs.any(|input| {
            let file = if input.is_dir() { &input.join("config.json") } else { input };
            file.canonicalize().is_ok_and(|input| input == real)
        })
    };
    let fault = if output.is_dir() {
        "this is a folder, but must be a file"
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        "its folder does not exist"
    } else if output.canonicalize().is_ok_and(is_input) {
        "it is also an input, which would be lost: write to another file"
    } else {
        return Ok(check_writable(output)?);
    };
    Err(Error::file(output, fault).into())
}

/// Likewise, and refuses outputs of which one would replace another.
pub fn check_all(outputs: &[&Option<PathBuf>], inputs: &[&Option<PathBuf>]) -> Outcome {
    let mut files = HashSet::new();
    for output in outputs.iter().copied().flatten() {
        check(Some(output), inputs)?;
        let whole = output.canonicalize().or_else(|_| std::path::absolute(output));
        if whole.is_ok_and(|path| (path.is_file() || !path.exists()) && !files.insert(path)) {
            return Err(
                Error::file(output, "two outputs have this name, and one would be lost").into()
            );
        }
    }
    Ok(())
}

/// Refuses a `folder` that could not be made, or that files could not be written in.
pub fn check_folder(folder: &Path) -> Outcome {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let fault = if !nearest.is_dir() {
        format!("{} is not a folder", nearest.display())
    } else if check_writable(&nearest.join("heedful")).is_err() {
        format!("nothing can be written in {}", nearest.display())
    } else {
        return Ok(());
    };
    Err(Error::file(folder, fault).into())
}

/// A form of `name` that is safe in any folder, and that no file before this one has `taken`.
pub fn file_stem(name: &str, taken: &mut HashSet<String>) -> String {
    let safe =
        |c: char| if c.is_ascii_alphanumeric() || c == '_' { c.to_ascii_lowercase() } else { '-' };
    let first = String::from_iter(name.chars().take(MAX_STEM_LEN).map(safe));
    let first =
        Some(first.trim_start_matches('-')).filter(|it| !it.is_empty()).unwrap_or("unnamed");
    let (mut stem, mut number) = (first.to_owned(), 1);
    while !taken.insert(stem.clone()) {
        number += 1;
        stem = format!("{first}-{number}");
    }
    stem
}
