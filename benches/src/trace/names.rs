//! Recognises the two lengths by the names that traces and serving benchmarks give them.

use super::quoted;

const PREFIXES: &[&str] = &["numberof", "num", "total", "usage", "n", ""];
const UNITS: &[&str] =
    &["tokens", "token", "toks", "lengths", "length", "lens", "len", "count", "size"];

/// What serving benchmarks call the number of requests in a run.
const REQUEST_COUNTS: &[&str] = &[
    "completed",
    "numprompts",
    "numrequests",
    "requestcount",
    "requests",
    "successfulrequests",
    "totalrequests",
];

/// One of a request's two lengths.
struct Length {
    what: &'static str,
    examples: &'static str,
    stems: &'static [&'static str],
}

const LENGTHS: [Length; 2] = [
    Length {
        what: "prompt length",
        examples: "prompt_tokens, input_length, ContextTokens or Request tokens",
        stems: &["prompt", "input", "context", "request", "prefill", "isl"],
    },
    Length {
        what: "output length",
        examples: "output_tokens, output_length, GeneratedTokens or Response tokens",
        stems: &[
            "output",
            "generated",
            "generation",
            "gen",
            "response",
            "completion",
            "candidates",
            "decode",
            "osl",
        ],
    },
];

/// How many of the two lengths are among `names`.
pub(super) fn lengths_named(names: &[&str]) -> usize {
    LENGTHS.iter().filter(|length| !length.candidates(names).is_empty()).count()
}

/// The indices in `names` of the prompt's length and of the output's.
pub(super) fn locate(names: &[&str]) -> Result<[usize; 2], String> {
    let [prompt, output] = LENGTHS.each_ref().map(|length| match length.candidates(names)[..] {
        [index] => Ok(index),
        [] => Err(format!(
            "no {} is named in {}: call it {}",
            length.what,
            quoted(&names.join(", ")),
            length.examples
        )),
        [first, second, ..] => Err(format!(
            "both {} and {} could be the {}: rename or remove one",
            quoted(names[first]),
            quoted(names[second]),
            length.what
        )),
    });
    Ok([prompt?, output?])
}

/// Whether both names say that they are totals, as `total_input_tokens` does.
pub(super) fn are_totals(names: [&str; 2]) -> bool {
    names.iter().all(|name| letters(last_part(name)).starts_with("total"))
}

pub(super) fn counts_requests(name: &str) -> bool {
    REQUEST_COUNTS.contains(&letters(last_part(name)).as_str())
}

/// Whether a list of this name holds lengths for certain. `prompt_tokens` may be token ids.
pub(super) fn says_lengths(name: &str) -> bool {
    ["len", "lens", "length", "lengths"].iter().any(|unit| letters(name).ends_with(unit))
}

/// A name without its case and punctuation.
pub(super) fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// `input_tokens`, of `gen_ai.usage.input_tokens`.
pub(super) fn last_part(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, last)| last)
}

impl Length {
    /// The names that fit. A bare `prompt` may hold text, so `prompt_tokens` goes before it, and a
    /// whole name goes before the end of a dotted one.
    fn candidates(&self, names: &[&str]) -> Vec<usize> {
        let best_fit = |name: &&str| {
            let ends = name.match_indices('.').map(|(dot, _)| (&name[dot..], false));
            ends.chain([(*name, true)])
                .filter_map(|(end, whole)| Some((self.fit(end)?, whole)))
                .max()
        };
        // `cache_read.input_tokens` is at most a part of a length.
        let is_whole = |name: &str| !name.to_lowercase().contains("cache");
        let fits =
            Vec::from_iter(names.iter().map(|name| best_fit(name).filter(|_| is_whole(name))));
        let best = fits.iter().copied().max().flatten();
        (0..names.len()).filter(|&index| best.is_some() && fits[index] == best).collect()
    }

    fn fit(&self, name: &str) -> Option<Fit> {
        let name = letters(name);
        let mut rest = name.as_str();
        let mut units = Vec::new();
        while let Some(&unit) = UNITS.iter().find(|&unit| rest.ends_with(unit)) {
            rest = &rest[..rest.len() - unit.len()];
            units.push(unit);
        }
        let is_stem = |prefix| rest.strip_prefix(prefix).is_some_and(|s| self.stems.contains(&s));
        match units[..] {
            _ if !PREFIXES.iter().any(is_stem) => None,
            // A `request_count` counts requests.
            ["count"] => None,
            [] | ["size"] => Some(Fit::Loose),
            _ => Some(Fit::Close),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Loose,
    Close,
}
