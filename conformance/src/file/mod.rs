//! Case files: one attention call in a safetensors file.

mod container;
mod options;
mod read;
mod write;

use std::{fs::File, io::Read, path::Path};

use heedful::{Error, Result, write_atomically};

use crate::{Case, Results};

impl Case {
    /// Reads and checks a case file. An error names the file, and the tensor or key at fault.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        Self::from_reader(file).map_err(|error| Error::file(path, error))
    }

    /// Reads and checks a case file's bytes. Memory use is bounded by the bytes that arrive.
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        read::case(reader)
    }

    /// Checks the case, and gives the bytes of its file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        write::case(self)
    }

    /// Replaces the file at `path` with the case, or leaves it as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.to_bytes()?)
    }
}

impl Results {
    /// Replaces the file at `path` with a safetensors file of `out` and `lse`.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &write::results(self)?)
    }
}
