use heedful_hal::cpu::CpuSource;
use heedful_kernels::{Kernels, Role};
use serde_json::{Value, json};

use super::*;
use crate::{Cpu, DType, Device, KvTypes, SimdLevel};

fn spec() -> Spec {
    let spec = Spec::new(8, 2, 64, DType::BF16).with_kv_dtype(DType::F8E4M3);
    spec.with_v_head_dim(32).paged(16).with_sinks().with_bias()
}

fn save(path: &Path, cpu: &Cpu, spec: Spec) -> Tuning {
    let prefill = Some(CpuSource::tile_candidates(cpu, &spec, Role::Prefill)[1]);
    let mut tuning = Tuning::default();
    tuning.set(spec, Tiles { prefill, decode: None });
    tuning.save(path, cpu).unwrap();
    tuning
}

/// Saves a tuning with a tile that is not the default, edits the file, and loads it.
fn reload(edit: impl FnOnce(&mut Value)) -> (Tiles, Result<Tiles>) {
    let (cpu, folder) = (Cpu::new().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("tuning.json");
    let tiles = save(&path, &cpu, spec()).tiles(&cpu, &spec());

    let mut file = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    edit(&mut file);
    std::fs::write(&path, file.to_string()).unwrap();
    (tiles, Tuning::load(&path, &cpu).map(|tuning| tuning.tiles(&cpu, &spec())))
}

#[test]
fn a_saved_tuning_loads_as_it_was_in_any_version_of_the_library() {
    for version in [env!("CARGO_PKG_VERSION"), "0.0.1"] {
        let (saved, loaded) = reload(|file| file["library_version"] = json!(version));
        assert_eq!(loaded, Ok(saved));
    }
}

#[test]
fn released_files_open_whole() {
    let cpu = Cpu::builder().simd(SimdLevel::Portable).build().unwrap();
    let all = Spec::new(4, 1, 32, DType::F16).with_v_head_dim(16).with_kv_dtype(DType::F8E4M3);
    let all = all.paged(16).with_softcap().with_sinks().with_alibi().with_mask().with_bias();
    let stored = |types: &str, spec| types.parse::<KvTypes>().unwrap().apply(spec);
    let lists = Spec::new(4, 2, 16, DType::F32).with_v_head_dim(8).with_key_lists(3, 4);
    let ranges = Spec::new(4, 2, 32, DType::F16).paged(4).with_key_ranges(2).with_softcap();
    let of_0_2 = [
        Spec::new(2, 1, 8, DType::BF16).paged(4),
        stored("i8", lists.with_mask().with_bias()),
        stored("q8_0/q4_0", ranges.with_invariant()),
    ];
    for (text, specs) in [
        (
            include_str!("../../../tests/released/tuning-0.1.json"),
            &[all, Spec::new(4, 2, 16, DType::F32)][..],
        ),
        (include_str!("../../../tests/released/tuning-0.2.json"), &of_0_2),
    ] {
        let mut file: Value = serde_json::from_str(text).unwrap();
        file["device"] = json!(cpu.info().name);
        let path = tempfile::NamedTempFile::new().unwrap();
        fs::write(&path, file.to_string()).unwrap();

        let [prefill, decode] = [Tile::new(512, 144), Tile::new(128, 512)].map(Some);
        let mut expected = Tuning::default();
        specs.iter().for_each(|&it| expected.set(it, Tiles { prefill, decode }));
        assert_eq!(Tuning::load(&path, &cpu), Ok(expected));
    }
}

#[test]
fn saving_keeps_the_entries_of_other_specs_and_devices_and_any_other_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (best, portable) = (Cpu::new().unwrap(), Cpu::builder().simd(SimdLevel::Portable));
    let (portable, path) = (portable.build().unwrap(), file.path());
    let mut both = save(path, &portable, spec());
    let of_best = save(path, &best, spec());
    for _ in 0..2 {
        both.tiles.extend(save(path, &portable, spec().with_alibi()).tiles);
    }
    assert_eq!(Tuning::load(path, &portable), Ok(both));
    assert_eq!(Tuning::load(path, &best).unwrap().tiles[&spec()], of_best.tiles[&spec()]);
    assert_eq!(entries_in(path).unwrap().len(), if best.info() == portable.info() { 2 } else { 3 });

    for other in [r#"{"format_version": 2}"#, "notes"] {
        fs::write(path, other).unwrap();
        assert!(of_best.save(path, &best).is_err());
        assert_eq!(fs::read_to_string(path).unwrap(), other);
    }
}

#[test]
fn a_file_from_another_format_or_device_is_set_aside() {
    for field in ["backend", "device", "driver", "products"] {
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
