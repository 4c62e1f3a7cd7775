//! No bytes may make the case reader panic or allocate wildly, and what it accepts must be usable.

#![no_main]

use heedful::{DType, KvFormat, Mask, Spec};
use heedful_conformance::Case;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use serde_json::{Value, json};

/// Pages can be shared, so a small file can ask for much work.
const MAX_REFERENCE_WORK: usize = 1 << 12;

fuzz_target!(|bytes: &[u8]| {
    let Ok(case) = Case::from_reader(bytes) else { return };
    let written = case.to_bytes().expect("an accepted case can be written");
    let again = Case::from_reader(&written[..]).expect("a written case can be read");
    assert_eq!((again.spec(), again.mask, &again.q), (case.spec(), case.mask, &case.q));
    let shape = case.batch().shape();
    if shape.tokens.saturating_mul(shape.keys) <= MAX_REFERENCE_WORK {
        case.reference().expect("an accepted case has an answer");
    }
});

// Changing bytes alone seldom leaves the offsets, the shapes and the header's length in agreement,
// so half of the mutations edit the header and lay the file out again. No seed files are needed.
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let bytes = match rng.u8(..64) {
        0 => valid_file(&mut rng),
        1..32 => edit_header(&data[..size], &mut rng),
        _ => None,
    };
    match bytes.filter(|bytes| bytes.len() <= max_size) {
        Some(bytes) => {
            data[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});

fn valid_file(rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let mut spec = Spec::new(2, 1, 2, DType::F16).with_kv_dtype(*rng.choice(DType::FLOATS)?);
    spec.page_size = rng.bool().then(|| rng.usize(1..4));
    [spec.softcap, spec.sinks, spec.alibi, spec.mask, spec.bias] = [(); 5].map(|()| rng.bool());
    spec.key_ranges = rng.bool().then(|| rng.usize(..3));
    if rng.bool() {
        spec = spec.with_key_lists(rng.usize(..3), rng.usize(1..3));
    }
    spec = match rng.u8(..6) {
        0 | 1 => spec.with_v_head_dim(32).with_v_format(*rng.choice(KvFormat::BLOCKS)?),
        2 => spec.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups: 2 }),
        _ => spec,
    };
    let lens: Vec<_> = (0..rng.u8(..3)).map(|_| (rng.usize(..3), rng.usize(..5))).collect();
    let mut case = Case::random(spec, Mask::sliding_window(2), &lens, 0).ok()?;
    for sequence in &mut case.sequences {
        (sequence.k_offset, sequence.q_offset) = (rng.i64(-1..2), rng.bool().then_some(1));
    }
    case.with_reference().ok()?.to_bytes().ok()
}

fn edit_header(file: &[u8], rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let (len, rest) = file.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
    let mut header: serde_json::Map<String, Value> = serde_json::from_slice(header).ok()?;
    let name = rng.choice(header.keys().cloned().collect::<Vec<_>>())?;
    let size = rng.choice([0, 0, 1, 2, 3, 1025, 1 << 24, 1 << 31, 1 << 40, 1 << 60, u64::MAX])?;
    let entry = header[&name].as_object_mut()?;
    match (name.as_str(), rng.u8(..8)) {
        (_, 0) => drop(header.remove(&name)),
        ("__metadata__", _) => {
            let (size, keys) = (size.to_string(), Vec::from_iter(Case::OPTIONS.split(", ")));
            let value =
                rng.choice([&size, &size, "-1", "True", "HND", "1e-50", "append", "q4_0"])?;
            entry.insert(rng.choice(keys)?.into(), value.into());
        }
        (_, 1) => {
            let dtype = rng.choice([
                "F64", "F32", "BF16", "F8_E4M3", "I64", "I32", "I8", "U8", "BOOL", "F4",
            ])?;
            entry.insert("dtype".into(), dtype.into());
        }
        (_, 2) => drop(entry.get_mut("shape")?.as_array_mut()?.pop()),
        _ => {
            let shape = entry.get_mut("shape")?.as_array_mut()?;
            for size in [size, 0].into_iter().take(rng.usize(1..=2)) {
                *rng.choice(shape.iter_mut())? = size.into();
            }
        }
    }
    lay_out(header, data)
}

/// Gives each tensor as many bytes as its shape needs, starting with those that it had.
fn lay_out(mut header: serde_json::Map<String, Value>, old: &[u8]) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    for (_, entry) in header.iter_mut().filter(|(name, _)| *name != "__metadata__") {
        let bits = entry["dtype"].as_str()?.trim_start_matches(char::is_alphabetic).parse();
        let sizes = entry["shape"].as_array()?.iter().filter_map(Value::as_u64);
        let len = sizes.fold(bits.unwrap_or(8) / 8, u64::saturating_mul).min(1 << 12) as usize;
        let had = old.get(entry["data_offsets"][0].as_u64()? as usize..)?;
        entry["data_offsets"] = json!([data.len(), data.len() + len]);
        data.extend(had.iter().chain(std::iter::repeat(&0)).take(len));
    }
    let header = serde_json::to_vec(&header).ok()?;
    Some([&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
}
