//! Bucket sets as JSON files.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{BucketSet, CostModel};
use crate::{Bucket, Error, Result, error::ensure, parse_json, read_text, write_atomically};

const FORMAT_VERSION: u64 = 1;

/// Room for the largest set that [`BucketSet::save`] can write.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Header {
    format_version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedSet {
    format_version: u64,
    limits: Bucket,
    costs: CostModel,
    buckets: Vec<Bucket>,
}

impl BucketSet {
    /// Writes the set, with its limits and costs, as JSON. The file is whole or is left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let saved = SavedSet {
            format_version: FORMAT_VERSION,
            limits: self.limits(),
            costs: self.costs(),
            buckets: self.buckets().to_vec(),
        };
        let path = path.as_ref();
        let json =
            serde_json::to_string_pretty(&saved).map_err(|error| Error::file(path, error))?;
        write_atomically(path, (json + "\n").as_bytes())
    }

    /// Reads a set that [`save`](Self::save) wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        parse_file(path.as_ref(), parse_set)
    }
}

fn parse_set(text: &str) -> Result<BucketSet> {
    let invalid = |error| Error::Invalid(format!("this is not a saved bucket set: {error}"));
    let Header { format_version } = parse_json(text).map_err(invalid)?;
    ensure!(
        format_version == FORMAT_VERSION,
        "format_version is {format_version}, but this version of Heedful reads {FORMAT_VERSION}"
    );
    let SavedSet { limits, costs, buckets, .. } = parse_json(text).map_err(invalid)?;
    BucketSet::new(limits, buckets, costs)
}

/// Parses a text file, and puts its name on any error.
pub(super) fn parse_file<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|error| Error::file(path, error))
}
