//! Checks where a command will write, before it does any work.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use heedful::{Error, check_writable};

use crate::failure::Outcome;

const MAX_STEM_LEN: usize = 100;

/// Refuses `outputs` that could not be written, or that would replace `inputs` or each other.
pub fn check(outputs: &[&Option<PathBuf>], inputs: &[&Option<PathBuf>]) -> Outcome {
    // A model may be given as its folder.
    let file = |path: &PathBuf| if path.is_dir() { path.join("config.json") } else { path.clone() };
    let inputs = inputs.iter().copied().flatten().flat_map(|path| file(path).canonicalize());
    let (inputs, mut files) = (Vec::from_iter(inputs), HashSet::new());
    for output in outputs.iter().copied().flatten() {
        let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
        let whole = output.canonicalize().or_else(|_| std::path::absolute(output));
        let fault = if output.is_dir() {
            "this is a folder, but must be a file"
        } else if folder.is_some_and(|folder| !folder.is_dir()) {
            "its folder does not exist"
        } else if whole.as_ref().is_ok_and(|path| inputs.contains(path)) {
            "it is also an input, which would be lost: write to another file"
        } else if whole.is_ok_and(|path| (path.is_file() || !path.exists()) && !files.insert(path))
        {
            "two outputs have this name, and one would be lost"
        } else {
            check_writable(output)?;
            continue;
        };
        return Err(Error::file(output, fault).into());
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
