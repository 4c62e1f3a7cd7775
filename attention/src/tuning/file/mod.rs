//! The JSON form of a tuning, which records everything that its timings depended on.

use std::{fs, path::Path};

use heedful_hal::{DeviceInfo, warn};
use heedful_kernels::{Tile, Tiles};
use serde::{Deserialize, Serialize};

use super::Tuning;
use crate::{
    Backend, Error, Result, Spec, limits::check_spec, parse_json, read_text, write_atomically,
};

const FORMAT_VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// All that can be assumed of a file in another format.
#[derive(Deserialize)]
#[serde(expecting = "an object that `heedful tune` wrote")]
struct Header {
    format_version: u64,
}

#[derive(Serialize, Deserialize)]
struct File {
    format_version: u64,
    library_version: String,
    /// The device that was tuned last.
    #[serde(flatten)]
    timed_on: Identity,
    entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Identity {
    backend: String,
    device: String,
    driver: String,
    /// `None` for a GPU, and in files from before these were recorded.
    products: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    spec: Spec,
    prefill: Option<Tile>,
    decode: Option<Tile>,
    /// Its device, if that is not the file's.
    #[serde(skip_serializing_if = "Option::is_none")]
    timed_on: Option<Identity>,
}

impl Tuning {
    /// Reads the tiles that a file has for `device`, with its driver or SIMD level and its products.
    ///
    /// A file with none, or in a later format, gives the default and a warning. So does a tile that
    /// the device no longer offers.
    ///
    /// # Errors
    ///
    /// If the file is missing or damaged.
    pub fn load<D: Backend>(path: impl AsRef<Path>, device: &D) -> Result<Self> {
        let (path, here) = (path.as_ref(), Identity::of(device.info()));
        let set_aside = |why: String| {
            let path = path.display();
            warn(format!("{path} is set aside, and the default tiles are used: {why}. Tune again"));
            Ok(Self::default())
        };
        let file = match File::read(path)? {
            Ok(file) => file,
            Err(why) => return set_aside(why),
        };

        let mut tuning = Self::default();
        for (index, entry) in file.entries.iter().enumerate() {
            if entry.timed_on.as_ref().unwrap_or(&file.timed_on).difference_from(&here).is_some() {
                continue;
            }
            check_spec(&entry.spec)
                .map_err(|why| Error::file(path, format!("entries[{index}]: {why}")))?;
            let tiles = Tiles { prefill: entry.prefill, decode: entry.decode };
            tuning.set(entry.spec, tiles);
            if tuning.tiles(device, &entry.spec) != tiles {
                let why = "has a tile that the device does not offer, so the default is used";
                warn(format!("{}: entries[{index}] {why}", path.display()));
            }
        }
        let why_none = file.timed_on.difference_from(&here).filter(|_| tuning.tiles.is_empty());
        why_none.map_or(Ok(tuning), set_aside)
    }

    /// Adds these tiles to the file at `path`, atomically. Its entries for other specs and other
    /// devices stay.
    ///
    /// # Errors
    ///
    /// If the file cannot be written, or holds something else, which would be lost.
    pub fn save<D: Backend>(&self, path: impl AsRef<Path>, device: &D) -> Result<()> {
        let (path, here) = (path.as_ref(), Identity::of(device.info()));
        // Two programs that finish together must not both start from the old entries. Not every
        // system can lock a folder, and it is better to save without than not at all.
        let folder =
            std::path::absolute(path).ok().and_then(|it| fs::File::open(it.parent()?).ok());
        let _lock = folder.filter(|folder| folder.lock().is_ok());

        let mut entries = entries_in(path)?;
        entries.iter_mut().for_each(|entry| drop(entry.timed_on.take_if(|on| *on == here)));
        entries.retain(|entry| entry.timed_on.is_some() || !self.tiles.contains_key(&entry.spec));
        // Of two entries that apply, the later wins.
        entries.sort_by_key(|entry| entry.timed_on.is_none());
        entries.extend(self.tiles.iter().map(|(&spec, &Tiles { prefill, decode })| Entry {
            spec,
            prefill,
            decode,
            timed_on: None,
        }));
        let library_version = env!("CARGO_PKG_VERSION").into();
        let file =
            File { format_version: FORMAT_VERSION, library_version, timed_on: here, entries };
        let text = serde_json::to_string_pretty(&file).map_err(|error| Error::file(path, error))?;
        write_atomically(path, (text + "\n").as_bytes())
    }

    /// Refuses a `path` whose contents [`save`](Self::save) would refuse, before anything is timed.
    pub fn check_path(path: impl AsRef<Path>) -> Result<()> {
        entries_in(path.as_ref()).map(drop)
    }
}

/// The entries that `path` has already, each with its device.
fn entries_in(path: &Path) -> Result<Vec<Entry>> {
    if !fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0) {
        return Ok(Vec::new());
    }
    let kept = |why| Error::Invalid(format!("{why}. To keep what it holds, write to another file"));
    let file = File::read(path).and_then(|file| file.map_err(|why| Error::file(path, why)));
    let File { timed_on, entries, .. } = file.map_err(kept)?;
    let placed =
        |entry: Entry| Entry { timed_on: entry.timed_on.or(Some(timed_on.clone())), ..entry };
    Ok(entries.into_iter().map(placed).collect())
}

impl File {
    /// The inner error is that of a file in another format.
    fn read(path: &Path) -> Result<Result<Self, String>> {
        let (text, damaged) = (read_text(path, MAX_FILE_BYTES)?, |error| Error::file(path, error));
        match parse_json::<Header>(&text).map_err(damaged)?.format_version {
            FORMAT_VERSION => parse_json(&text).map(Ok).map_err(damaged),
            other => Ok(Err(format!("format_version is {other}, not {FORMAT_VERSION}"))),
        }
    }
}

impl Identity {
    fn of(info: &DeviceInfo) -> Self {
        let products = info.details.iter().find(|(name, _)| name == "products");
        Self {
            backend: info.backend.clone(),
            device: info.name.clone(),
            driver: info.driver.clone(),
            products: products.map(|(_, value)| value.clone()),
        }
    }

    fn difference_from(&self, here: &Self) -> Option<String> {
        let current = here.products.as_deref().unwrap_or("none");
        // A file that does not say is older than AMX, whose tiles are quite different.
        let unrecorded = if current == "amx" { "not recorded" } else { current };
        let fields = [
            ("backend", &*self.backend, &*here.backend),
            ("device", &self.device, &here.device),
            ("driver", &self.driver, &here.driver),
            ("products", self.products.as_deref().unwrap_or(unrecorded), current),
        ];
        let (field, saved, current) = fields.into_iter().find(|(_, saved, here)| saved != here)?;
        Some(format!("{field} is {saved:?}, not {current:?}"))
    }
}

#[cfg(test)]
mod tests;
