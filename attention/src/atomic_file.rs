//! Writing a file so that no reader ever sees part of it.

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// Replaces the file at `path` with `contents`, or leaves it as it was.
///
/// A link is followed, and a file keeps its mode. A pipe or a device is written to, not replaced.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || match Target::of(path)? {
        Target::Stream => fs::write(path, contents),
        Target::File { path, old } => {
            let mut file = temporary_beside(&path)?;
            if let Some(old) = old {
                // Only root may give a file away. Anyone else becomes its owner, as with an editor.
                #[cfg(unix)]
                let _ = {
                    use std::os::unix::fs::{MetadataExt, fchown};
                    fchown(&file, Some(old.uid()), Some(old.gid()))
                };
                file.as_file().set_permissions(old.permissions())?;
            }
            file.as_file_mut().write_all(contents)?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|error| error.error)
        }
    };
    write().map_err(|error| Error::file(path, error))
}

/// Refuses a `path` that [`write_atomically`] could not make a file for, and changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    let check = || match Target::of(path)? {
        // Opening a pipe would wait for its reader, and closing it would send that reader away.
        Target::Stream => Ok(()),
        Target::File { path, .. } => temporary_beside(&path).map(drop),
    };
    check().map_err(|error| Error::file(path, format!("it cannot be written: {}", error.kind())))
}

/// What a path leads to.
enum Target {
    /// A regular file, which may not exist yet.
    File { path: PathBuf, old: Option<Metadata> },
    /// A pipe, a terminal or a device.
    Stream,
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Ok(old) if !old.is_file() => return Ok(Self::Stream),
            Ok(old) => Some(old),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        // Unlike `canonicalize`, this follows a link to a file that is still to be made. A loop of
        // links has been refused above.
        let mut path = path.to_owned();
        while let Ok(target) = fs::read_link(&path) {
            path = folder_of(&path).join(target);
        }
        Ok(Self::File { path, old })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // A temporary file is private by default, but the result should follow the umask.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.tempfile_in(folder_of(path))
}

#[cfg(all(test, unix))]
mod tests {
    use std::{
        os::unix::fs::{FileTypeExt, PermissionsExt, symlink},
        process::Command,
    };

    use super::*;

    #[test]
    fn a_link_stays_a_link_and_its_file_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        symlink("file", &link).unwrap();
        write_atomically(&link, b"first").unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        write_atomically(&link, b"second").unwrap();

        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"second");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_pipe_is_written_to_and_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        check_writable(&pipe).unwrap();
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            || fs::read(pipe).unwrap()
        });
        write_atomically(&pipe, b"through").unwrap();
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
        assert_eq!(reader.join().unwrap(), b"through");
    }

    #[test]
    fn a_link_that_leads_to_no_folder_is_refused_ahead() {
        let folder = tempfile::tempdir().unwrap();
        for (name, target) in [("loop", "loop"), ("astray", "absent/file")] {
            let link = folder.path().join(name);
            symlink(target, &link).unwrap();
            assert!(check_writable(&link).is_err() && write_atomically(&link, b"").is_err());
        }
    }
}
