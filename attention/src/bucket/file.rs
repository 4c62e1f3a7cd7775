//! Bucket sets as JSON files, and the reading of text that both kinds of bucket file share.

use std::{fs::File, io::Read, path::Path};

use serde::{Deserialize, Serialize};

use super::{BucketSet, CostModel};
use crate::{Bucket, Error, Result, error::ensure, write_atomically};

const FORMAT_VERSION: u64 = 1;

/// Twice the size of the largest set that [`BucketSet::save`] can write.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Header {
    format_version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedSet {
    format_version: u64,
    limits: SavedBucket,
    costs: SavedCosts,
    buckets: Vec<SavedBucket>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedBucket {
    seqs: usize,
    tokens: usize,
    query_len: usize,
    keys: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedCosts {
    per_token: f64,
    per_pair: f64,
    per_launch: f64,
    dense: bool,
}

impl BucketSet {
    /// Writes the set, with its limits and costs, as JSON. The file is whole or is left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let CostModel { per_token, per_pair, per_launch, dense } = self.costs();
        let saved = SavedSet {
            format_version: FORMAT_VERSION,
            limits: self.limits().into(),
            costs: SavedCosts { per_token, per_pair, per_launch, dense },
            buckets: self.buckets().iter().map(|&bucket| bucket.into()).collect(),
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
    let Header { format_version } = serde_json::from_str(text).map_err(invalid)?;
    ensure!(
        format_version == FORMAT_VERSION,
        "format_version is {format_version}, but this version of Heedful reads {FORMAT_VERSION}"
    );
    let SavedSet { limits, costs, buckets, .. } = serde_json::from_str(text).map_err(invalid)?;
    let prices = CostModel::new(costs.per_token, costs.per_pair, costs.per_launch)?;
    let buckets = buckets.into_iter().map(Bucket::from).collect();
    BucketSet::new(limits.into(), buckets, CostModel { dense: costs.dense, ..prices })
}

/// Parses a text file, and puts its name on any error.
pub(super) fn parse_file<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > MAX_FILE_BYTES {
        return Err(Error::file(path, format!("a bucket file has at most {MAX_FILE_BYTES} bytes")));
    }
    parse(&decode(&bytes)).map_err(|error| Error::file(path, error))
}

/// Only comments may hold more than ASCII, so an encoding that has no mark needs no guess.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

impl From<Bucket> for SavedBucket {
    fn from(Bucket { seqs, tokens, query_len, keys, .. }: Bucket) -> Self {
        Self { seqs, tokens, query_len, keys }
    }
}

impl From<SavedBucket> for Bucket {
    fn from(SavedBucket { seqs, tokens, query_len, keys }: SavedBucket) -> Self {
        Self::new(seqs, tokens, query_len, keys)
    }
}
