//! Mooncake's `hash_ids`: an id for each block of a prompt.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use heedful::{Result, ensure};
use serde_json::Value;

use super::{Request, quoted};

/// Refuses ids that cannot stand for `block_tokens` tokens each, since a prompt has too many.
pub fn check_block_ids(requests: &[Request], block_tokens: usize) -> Result<()> {
    for (Request { prompt_tokens, block_ids, .. }, number) in requests.iter().zip(1u64..) {
        let (given, blocks) = (block_ids.len(), prompt_tokens.div_ceil(block_tokens.max(1)));
        ensure!(
            given <= blocks,
            "request {number} has {given} hash_ids, but its {prompt_tokens} tokens make only \
             {blocks} of the blocks of {block_tokens}"
        );
    }
    Ok(())
}

/// The ids in a JSON list of numbers or words. Only their equality matters.
pub(super) fn parse(name: &str, list: &str) -> Result<Vec<u64>, String> {
    let id = |entry: Value| {
        let text = entry.as_str().map_or_else(|| entry.to_string(), String::from);
        let text = text.trim_end_matches(".0");
        text.parse().unwrap_or_else(|_| BuildHasherDefault::<DefaultHasher>::new().hash_one(text))
    };
    let list = if list.trim().is_empty() { "null" } else { list };
    match serde_json::from_str::<Option<Vec<Value>>>(list) {
        Ok(ids) => Ok(ids.into_iter().flatten().map(id).collect()),
        Err(_) => Err(format!("{name} is {}, but must be a list of ids", quoted(list))),
    }
}
