//! A case's options as the metadata strings of its file.

use std::collections::{BTreeMap, HashMap};

use heedful::{Error, KvFormat, KvLayout, Result, hal::by_name};

use crate::Case;

const VERSION_KEY: &str = "format_version";
const VERSION: &str = "1";

impl Case {
    /// The keys that a file's metadata may have.
    pub const OPTIONS: &str = "causal, window_left, window_right, chunk, scale, softcap, k_scale, \
                               v_scale, k_format, v_format, kv_layout, index_block, invariant, \
                               staging, check, format, format_version";
}

/// Comes before all other checks, since a later version may have other keys and tensors.
pub(super) fn check_version(metadata: &BTreeMap<String, String>) -> Result<()> {
    match metadata.get(VERSION_KEY) {
        Some(text) if text.trim() != VERSION => Err(invalid(VERSION_KEY, text, VERSION)),
        _ => Ok(()),
    }
}

/// Whether Heedful wrote the file, rather than a user's own script.
pub(super) fn is_ours(metadata: &BTreeMap<String, String>) -> bool {
    metadata.contains_key(VERSION_KEY)
}

pub(super) fn apply(case: &mut Case, key: &str, text: &str) -> Result<()> {
    let value = text.trim().to_ascii_lowercase();
    let must_be = |wanted| invalid(key, text, wanted);
    let window = || match value.as_str() {
        "-1" => Ok(None),
        keys => keys.parse().map(Some).map_err(|_| must_be("a number of keys, or -1 for none")),
    };
    // A number that f32 would round to zero is refused, since 0 can mean "none".
    let number = || match value.parse::<f64>() {
        Ok(x) if (x as f32).is_finite() && (x as f32 != 0.0 || x == 0.0) => Ok(x as f32),
        _ => Err(must_be("a finite number that f32 can hold")),
    };
    let switch = || value.parse().map_err(|_| must_be("true or false"));
    let size = || {
        let size = value.parse().ok().filter(|&size: &usize| size > 0);
        size.ok_or_else(|| must_be("a whole number of at least 1"))
    };
    let format =
        || value.parse().map_err(|why: String| Error::Invalid(why.replacen("the format", key, 1)));
    match key {
        "causal" => case.mask.causal = switch()?,
        "invariant" => case.invariant = switch()?,
        "index_block" => case.index_block = size()?,
        "k_format" => case.k_format = format()?,
        "v_format" => case.v_format = format()?,
        "window_left" => case.mask.window_left = window()?,
        "window_right" => case.mask.window_right = window()?,
        "chunk" => case.mask.chunk = Some(size()?),
        "scale" => case.scale = Some(number()?),
        "softcap" => case.softcap = Some(number()?).filter(|&softcap| softcap != 0.0),
        "k_scale" => case.k_scale = number()?,
        "v_scale" => case.v_scale = number()?,
        "kv_layout" => match (value.as_str(), &mut case.paged) {
            ("nhd", _) => {}
            ("hnd", Some(layout)) => *layout = KvLayout::HeadMajor,
            ("hnd", None) => return Err(must_be("NHD, since k and v are not paged")),
            _ => return Err(must_be("NHD or HND")),
        },
        "staging" => {
            let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
            case.staging = names.map(|name| by_name(key, name)).collect::<Result<_, _>>()?;
        }
        "check" => case.check = Some(by_name(key, &value)?),
        "format" | VERSION_KEY => {}
        _ => {
            let keys = Case::OPTIONS;
            let message = format!("the metadata key {key:?} is unknown: the keys are {keys}");
            return Err(Error::Invalid(message));
        }
    }
    Ok(())
}

/// The metadata of any file that we write.
pub(super) fn version() -> HashMap<String, String> {
    HashMap::from([(VERSION_KEY.into(), VERSION.into())])
}

/// The options that are not at their defaults.
pub(super) fn describe(case: &Case) -> HashMap<String, String> {
    let count = |count: Option<usize>| count.map(|count| count.to_string());
    // The f64 spelling, so that a reader in any language gets the very same number.
    let number = |number: Option<f32>| number.map(|number| format!("{:?}", f64::from(number)));
    let factor = |factor: f32| number((factor != 1.0).then_some(factor));
    let blocks = |format: KvFormat| format.block_bytes().map(|_| format.to_string());
    let staging: Vec<_> = case.staging.iter().map(ToString::to_string).collect();
    let options = [
        ("causal", case.mask.causal.then(|| "true".into())),
        ("window_left", count(case.mask.window_left)),
        ("window_right", count(case.mask.window_right)),
        ("chunk", count(case.mask.chunk)),
        ("scale", number(case.scale)),
        ("softcap", number(case.softcap)),
        ("k_scale", factor(case.k_scale)),
        ("v_scale", factor(case.v_scale)),
        ("k_format", blocks(case.k_format)),
        ("v_format", blocks(case.v_format)),
        ("index_block", count(Some(case.index_block).filter(|&keys| keys != 1))),
        ("invariant", case.invariant.then(|| "true".into())),
        ("kv_layout", (case.paged == Some(KvLayout::HeadMajor)).then(|| "HND".into())),
        ("staging", (!staging.is_empty()).then(|| staging.join(","))),
        ("check", case.check.map(|check| check.to_string())),
    ];
    let set = options.into_iter().filter_map(|(key, text)| Some((key.into(), text?)));
    set.chain(version()).collect()
}

fn invalid(key: &str, text: &str, wanted: &str) -> Error {
    Error::Invalid(format!("{key} is {text:?}, but must be {wanted}"))
}
