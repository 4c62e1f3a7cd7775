//! Makes a request of one record: a row of a table, or a JSON object.
//!
//! Some services count a part of the prompt or of the output in a field of its own. Anthropic and
//! Bedrock leave cached tokens out of `input_tokens`, and Gemini leaves thoughts out of its output.

use heedful::limits::MAX_KEYS;

use super::{
    Record, Request, arrivals, block_ids, count,
    names::{self, letters},
};

/// Where a record's names have each thing that a request is made of.
pub(super) struct Columns {
    names: Vec<String>,
    /// The prompt's length, and the output's.
    pub lengths: [usize; 2],
    /// Tokens of the prompt that were read from a cache, and those that were written to one.
    cached: [Option<usize>; 2],
    /// Gemini's results of tools, which belong to the prompt, and thoughts, which are output.
    apart: [Option<usize>; 2],
    total: Option<usize>,
    arrival: Option<usize>,
    block_ids: Option<usize>,
}

impl Columns {
    pub fn locate(all: &[&str]) -> Result<Self, String> {
        let lengths = names::locate(all)?;
        let object = all[lengths[0]].rfind('.').map_or("", |dot| &all[lengths[0]][..=dot]);
        let siblings =
            Vec::from_iter(all.iter().map(|name| name.strip_prefix(object).map(letters)));
        let find = |is_it: &dyn Fn(&str) -> bool| {
            siblings.iter().position(|name| name.as_deref().is_some_and(is_it))
        };
        let cache = |verbs: &[&str]| find(&|name| is_cache_count(name, verbs));
        let tokens = |stem| find(&|name| name.contains(stem) && is_count(name));
        Ok(Self {
            names: all.iter().map(|&name| name.into()).collect(),
            lengths,
            cached: [cache(&["read"]), cache(&["creation", "write"])],
            apart: [tokens("tooluse"), tokens("thought")],
            total: find(&|name| name.ends_with("totaltokens") || name == "totaltokencount"),
            arrival: arrivals::locate(all),
            block_ids: all.iter().position(|name| letters(name) == "hashids"),
        })
    }

    pub fn length_names(&self) -> [&str; 2] {
        self.lengths.map(|index| self.names[index].as_str())
    }

    /// Reads a record's cells. If `comma_groups`, `4,808` is thousands.
    pub fn record(&self, cells: &[&str], comma_groups: bool) -> Result<Record, String> {
        let read = |index: usize| count::parse(&self.names[index], cells[index], comma_groups);
        let is_given =
            |index: &usize| !matches!(cells[*index].trim(), "" | "null" | "NaN" | "None");
        let optional = |index: Option<usize>| index.filter(is_given).map_or(Ok(0), read);
        let mut prompt = read(self.lengths[0])? + optional(self.apart[0])?;
        let output = read(self.lengths[1])? + optional(self.apart[1])?;

        let cached = optional(self.cached[0])? + optional(self.cached[1])?;
        let total = self.total.and_then(|index| read(index).ok());
        if cached > 0 && self.is_counted_apart(cached, [prompt, output], total)? {
            prompt += cached;
        }
        if prompt + output > MAX_KEYS {
            let (names, sum) = (self.length_names().join(" + "), prompt + output);
            return Err(format!("{names} is {sum}, but the limit is {MAX_KEYS}"));
        }

        let ids = self.block_ids.map(|index| block_ids::parse(&self.names[index], cells[index]));
        let arrival = |index: usize| arrivals::Cell::new(&self.names, index, cells[index]);
        let block_ids = ids.transpose()?.unwrap_or_default();
        Ok((Request { block_ids, ..Request::new(prompt, output) }, self.arrival.map(arrival)))
    }

    /// Whether the prompt's own count leaves out the `cached` tokens.
    fn is_counted_apart(
        &self,
        cached: usize,
        [prompt, output]: [usize; 2],
        total: Option<usize>,
    ) -> Result<bool, String> {
        let own_name = self.length_names()[0];
        let cache_name =
            self.cached.iter().flatten().next().map_or("", |&index| &self.names[index]);
        let (own, cache) = (letters(own_name), letters(cache_name));
        // Logs in OpenAI's or OpenTelemetry's terms repeat a service's cache counts, and add them in.
        let includes = own.contains("prompt") || own.starts_with("genai");
        match total {
            _ if cached > prompt || !includes && cache.contains("inputtoken") => Ok(true),
            Some(total) if total == prompt + cached + output => Ok(true),
            _ if includes || total == Some(prompt + output) => Ok(false),
            _ => Err(format!(
                "{own_name} may or may not include {cache_name}: add a total_tokens, or give the \
                 whole prompt as prompt_tokens"
            )),
        }
    }
}

fn is_count(name: &str) -> bool {
    name.ends_with("tokens") || name.ends_with("tokencount")
}

/// A count's details, such as its share with a lifetime of `5m`, would count its tokens twice.
fn is_cache_count(name: &str, verbs: &[&str]) -> bool {
    let is_detail = name.contains("detail") || name.contains(char::is_numeric);
    let fits = |verb: &&str| name.contains(verb) && (is_count(name) || name.ends_with(verb));
    name.contains("cache") && !is_detail && verbs.iter().any(fits)
}
