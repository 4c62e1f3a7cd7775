//! Case files: one call of an operator in a safetensors file.

mod container;
mod linear;
mod options;
mod read;
mod write;

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use heedful::{
    Error, Result,
    backend::Operator,
    bail,
    linear::{ConvSpec, DeltaSpec},
    write_atomically,
};

use crate::{AnyCase, Case, Judged};

impl Case {
    /// Reads and checks a case file. An error names the file, and the tensor or key at fault.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_file(path.as_ref(), Self::from_reader)
    }

    /// Reads and checks a case file's bytes. Memory use is bounded by the bytes that arrive.
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        match AnyCase::from_reader(reader)? {
            AnyCase::Attention(case) => Ok(case),
            AnyCase::Linear(_) => {
                bail!("the case is of linear attention, but must be of softmax attention")
            }
        }
    }

    /// The metadata of its file: the options that are not at their defaults, in one spelling.
    pub fn options(&self) -> HashMap<String, String> {
        options::describe(self)
    }

    /// Replaces the file at `path` with the case, or leaves it as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.to_bytes()?)
    }
}

impl AnyCase {
    /// Reads and checks a case file. An error names the file, and the tensor or key at fault.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_file(path.as_ref(), Self::from_reader)
    }

    /// Reads and checks a case file's bytes. Memory use is bounded by the bytes that arrive.
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        let (tensors, mut metadata) = container::read(reader)?;
        options::check_version(&metadata)?;
        let (tensors, operation) = (read::Tensors(tensors), metadata.remove(options::OPERATION));
        let operation = operation.as_deref().unwrap_or("attention");
        match operation.trim().to_ascii_lowercase().as_str() {
            "attention" => read::case(tensors, &metadata).map(Self::Attention),
            DeltaSpec::NAME => linear::delta_rule(tensors, &metadata).map(Self::Linear),
            ConvSpec::NAME => linear::causal_conv(tensors, &metadata).map(Self::Linear),
            _ => Err(options::invalid(
                options::OPERATION,
                operation,
                "attention, delta_rule or causal_conv",
            )),
        }
    }

    /// Checks the case, and gives the bytes of its file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        match self {
            Self::Attention(case) => case.to_bytes(),
            Self::Linear(case) => case.to_bytes(),
        }
    }

    /// Replaces the file at `path` with the case, or leaves it as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.to_bytes()?)
    }
}

impl Judged {
    /// Replaces the file at `path` with a safetensors file of the results.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = write::Tensors::default();
        self.results.iter().try_for_each(|(name, tensor)| tensors.add(name, tensor))?;
        write_atomically(path.as_ref(), &tensors.serialize(options::metadata([]))?)
    }
}

fn read_file<T>(path: &Path, read: impl FnOnce(File) -> Result<T>) -> Result<T> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    read(file).map_err(|error| Error::file(path, error))
}
