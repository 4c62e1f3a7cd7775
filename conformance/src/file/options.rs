//! A case's options as the metadata strings of its file.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Display,
};

use heedful::{Error, KvFormat, KvLayout, Result, bail, hal::by_name};
use strum::VariantArray;

use crate::Case;

pub(super) const OPERATION: &str = "operation";
pub(super) const VERSION_KEY: &str = "format_version";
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
    let (number, switch) = (|| number(key, text), || switch(key, text));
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
        "staging" => case.staging = names(key, &value)?,
        "check" => case.check = Some(by_name(key, &value)?),
        "format" | VERSION_KEY => {}
        _ => {
            let keys = Case::OPTIONS;
            bail!("the metadata key {key:?} is unknown: the keys are {keys}");
        }
    }
    Ok(())
}

/// A number that f32 would round to zero is refused, since 0 can mean "none".
pub(super) fn number(key: &str, text: &str) -> Result<f32> {
    match text.trim().parse::<f64>() {
        Ok(x) if (x as f32).is_finite() && (x as f32 != 0.0 || x == 0.0) => Ok(x as f32),
        _ => Err(invalid(key, text, "a finite number that f32 can hold")),
    }
}

/// The f64 spelling, so that a reader in any language gets the very same number.
pub(super) fn spelling(number: f32) -> String {
    format!("{:?}", f64::from(number))
}

pub(super) fn switch(key: &str, text: &str) -> Result<bool> {
    text.trim().to_ascii_lowercase().parse().map_err(|_| invalid(key, text, "true or false"))
}

/// The names of a [`list`].
pub(super) fn names<T: VariantArray + Display + Copy + Ord>(
    key: &str,
    text: &str,
) -> Result<BTreeSet<T>> {
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| Ok(by_name(key, name)?)).collect()
}

pub(super) fn list(names: &BTreeSet<impl Display>) -> Option<String> {
    (!names.is_empty()).then(|| Vec::from_iter(names.iter().map(ToString::to_string)).join(","))
}

/// The metadata of any file that we write: its version, and the options that are set.
pub(super) fn metadata(
    options: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> HashMap<String, String> {
    let all = options.into_iter().chain([(VERSION_KEY, Some(VERSION.into()))]);
    all.filter_map(|(key, text)| Some((key.into(), text?))).collect()
}

/// The options that are not at their defaults.
pub(super) fn describe(case: &Case) -> HashMap<String, String> {
    let count = |count: Option<usize>| count.map(|count| count.to_string());
    let number = |number: Option<f32>| number.map(spelling);
    let factor = |factor: f32| number((factor != 1.0).then_some(factor));
    let blocks = |format: KvFormat| format.block_bytes().map(|_| format.to_string());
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
        ("staging", list(&case.staging)),
        ("check", case.check.map(|check| check.to_string())),
    ];
    metadata(options)
}

pub(super) fn invalid(key: &str, text: &str, wanted: &str) -> Error {
    Error::Invalid(format!("{key} is {text:?}, but must be {wanted}"))
}
