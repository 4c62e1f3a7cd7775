//! The JSON form of a tuning, which records everything that its timings depended on.

use std::path::Path;

use heedful_hal::DeviceInfo;
use heedful_kernels::{Tile, Tiles};
use serde::{Deserialize, Serialize};

use super::Tuning;
use crate::{Backend, Error, Result, Spec, limits::check_spec, read_text, write_atomically};

const FORMAT_VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// All that can be assumed of a file in another format.
#[derive(Deserialize)]
#[serde(expecting = "an object that `heedful tune` wrote")]
struct Header {
    format_version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format_version: u64,
    library_version: String,
    backend: String,
    device: String,
    driver: String,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    spec: Spec,
    prefill: Option<Tile>,
    decode: Option<Tile>,
}

impl Tuning {
    /// Reads a file that [`save`](Self::save) wrote.
    ///
    /// A file from another version of the library keeps every tile that the device still offers.
    /// One from another format, device or driver is set aside: the result holds no tiles, and a
    /// warning goes to `tracing`. A missing or damaged file is an error.
    pub fn load<D: Backend>(path: impl AsRef<Path>, device: &D) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, MAX_FILE_BYTES)?;
        let set_aside = |why: String| {
            let path = path.display();
            tracing::warn!(
                "{path} is set aside, and the default tiles are used: {why}. Tune again"
            );
            Ok(Self::default())
        };
        let damaged = |error| Error::file(path, error);

        let Header { format_version } = serde_json::from_str(&text).map_err(damaged)?;
        if format_version != FORMAT_VERSION {
            return set_aside(format!("format_version is {format_version}, not {FORMAT_VERSION}"));
        }
        let file: File = serde_json::from_str(&text).map_err(damaged)?;
        if let Some(why) = file.difference_from(&File::empty(device.info())) {
            return set_aside(why);
        }

        let mut tuning = Self::default();
        for (index, entry) in file.entries.into_iter().enumerate() {
            let bad_entry = |why| Error::file(path, format!("entries[{index}]: {why}"));
            let (spec, tiles) =
                (entry.spec, Tiles { prefill: entry.prefill, decode: entry.decode });
            check_spec(&spec).map_err(|why| bad_entry(why))?;
            tuning.set(spec, tiles);
            if tuning.tiles(device, &spec) != tiles {
                let path = path.display();
                tracing::warn!(
                    "{path}: entries[{index}] has a tile that the device does not offer, so the default is used"
                );
            }
        }
        Ok(tuning)
    }

    /// Replaces the file at `path`, atomically, with these tiles and the identity of `device`.
    pub fn save<D: Backend>(&self, path: impl AsRef<Path>, device: &D) -> Result<()> {
        let entries = self.tiles.keys().map(|spec| {
            let Tiles { prefill, decode } = self.tiles(device, spec);
            Entry { spec: *spec, prefill, decode }
        });
        let file = File { entries: entries.collect(), ..File::empty(device.info()) };
        let text =
            serde_json::to_string_pretty(&file).map_err(|error| Error::file(&path, error))?;
        write_atomically(path.as_ref(), (text + "\n").as_bytes())
    }
}

impl File {
    fn empty(info: &DeviceInfo) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            library_version: env!("CARGO_PKG_VERSION").into(),
            backend: info.backend.clone(),
            device: info.name.clone(),
            driver: info.driver.clone(),
            entries: Vec::new(),
        }
    }

    fn difference_from(&self, here: &Self) -> Option<String> {
        let fields = [
            ("backend", &self.backend, &here.backend),
            ("device", &self.device, &here.device),
            ("driver", &self.driver, &here.driver),
        ];
        let (field, saved, current) = fields.into_iter().find(|(_, saved, here)| saved != here)?;
        Some(format!("{field} is {saved:?}, not {current:?}"))
    }
}

#[cfg(test)]
mod tests {
    use heedful_hal::cpu::CpuSource;
    use heedful_kernels::{Kernels, Role};
    use serde_json::{Value, json};

    use super::*;
    use crate::{Cpu, DType, Device, SimdLevel};

    fn spec() -> Spec {
        let spec = Spec::new(8, 2, 64, DType::BF16).with_kv_dtype(DType::F8E4M3);
        spec.with_v_head_dim(32).paged(16).with_sinks().with_bias()
    }

    /// Saves a tuning with a tile that is not the default, edits the file, and loads it.
    fn reload(edit: impl FnOnce(&mut Value)) -> (Tiles, Result<Tiles>) {
        let (cpu, folder) = (Cpu::new().unwrap(), tempfile::tempdir().unwrap());
        let (mut tuning, mut tiles) = (Tuning::default(), Tiles::default());
        tiles.prefill = Some(CpuSource::tile_candidates(&cpu, &spec(), Role::Prefill)[1]);
        tuning.set(spec(), tiles);
        let path = folder.path().join("tuning.json");
        tuning.save(&path, &cpu).unwrap();

        let mut file = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        edit(&mut file);
        std::fs::write(&path, file.to_string()).unwrap();
        (tiles, Tuning::load(&path, &cpu).map(|tuning| tuning.tiles(&cpu, &spec())))
    }

    #[test]
    fn a_saved_tuning_loads_as_it_was() {
        let (saved, loaded) = reload(|_| {});
        assert_eq!(loaded, Ok(saved));
    }

    #[test]
    fn a_file_from_another_version_of_the_library_keeps_its_tiles() {
        let (saved, loaded) = reload(|file| file["library_version"] = json!("0.0.1"));
        assert_eq!(loaded, Ok(saved));
    }

    #[test]
    fn a_file_from_0_1_opens_whole() {
        let cpu = Cpu::builder().simd(SimdLevel::Portable).build().unwrap();
        let mut file: Value =
            serde_json::from_str(include_str!("../../tests/released/tuning-0.1.json")).unwrap();
        file["device"] = json!(cpu.info().name);
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, file.to_string()).unwrap();

        let mut tiles = Tiles::default();
        (tiles.prefill, tiles.decode) = (Some(Tile::new(512, 144)), Some(Tile::new(128, 512)));
        let all = Spec::new(4, 1, 32, DType::F16).with_v_head_dim(16).with_kv_dtype(DType::F8E4M3);
        let all = all.paged(16).with_softcap().with_sinks().with_alibi().with_mask().with_bias();
        let mut expected = Tuning::default();
        expected.set(all, tiles);
        expected.set(Spec::new(4, 2, 16, DType::F32), tiles);
        assert_eq!(Tuning::load(&path, &cpu), Ok(expected));
    }

    #[test]
    fn a_file_from_another_format_or_device_is_set_aside() {
        for field in ["backend", "device", "driver"] {
            assert_eq!(reload(|file| file[field] = json!("other")).1, Ok(Tiles::default()));
        }
        let newer = |file: &mut Value| *file = json!({"format_version": 2, "entries": "anything"});
        assert_eq!(reload(newer).1, Ok(Tiles::default()));
    }

    #[test]
    fn a_tile_that_the_device_does_not_offer_is_never_used() {
        let edit = |file: &mut Value| file["entries"][0]["prefill"]["rows"] = json!(1_u64 << 31);
        assert_eq!(reload(edit).1, Ok(Tiles::default()));
    }

    #[test]
    fn a_damaged_file_is_an_error_that_says_where() {
        let (_, loaded) = reload(|file| file["entries"][0]["spec"]["kv_heads"] = json!(0));
        let message = loaded.unwrap_err().to_string();
        assert!(message.contains("tuning.json: entries[0]: kv_heads is 0"), "{message}");
        assert!(reload(|file| *file = json!({"tiles": []})).1.is_err());
    }
}
