//! Recognises the two lengths by the names that traces and serving benchmarks give them.

use super::quoted;

const PREFIXES: &[&str] = &["numberof", "num", "total", "n", ""];
const UNITS: &[&str] =
    &["tokens", "token", "toks", "lengths", "length", "lens", "len", "count", "size"];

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

impl Length {
    /// The names that fit. A bare `prompt` may hold text, so `prompt_tokens` goes before it.
    fn candidates(&self, names: &[&str]) -> Vec<usize> {
        let fits: Vec<_> = names.iter().map(|name| self.fit(name)).collect();
        let best = fits.iter().copied().max().flatten();
        (0..names.len()).filter(|&index| best.is_some() && fits[index] == best).collect()
    }

    fn fit(&self, name: &str) -> Option<Fit> {
        let letters = name.chars().filter(|c| c.is_alphanumeric());
        let name: String = letters.flat_map(char::to_lowercase).collect();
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
