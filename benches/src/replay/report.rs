//! What a replay counts and measures.

use std::{collections::BTreeMap, time::Duration};

use heedful::{Bucket, Result, bucket::BucketSet, prefill::Layout};
use itertools::Itertools;

use super::{
    latency::{Latency, Times},
    pass::{self, Pass},
    schedule::{Schedule, Scheduled, shape},
};

/// The results of a replay.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Report {
    /// Requests in the trace, empty ones included.
    pub requests: usize,
    /// Steps of the scheduler.
    pub steps: usize,
    /// Real prompt tokens, each counted once.
    pub prompt_tokens: u64,
    /// Those of the prompt tokens that were found in the cache, and so were not computed.
    pub cached_prompt_tokens: u64,
    /// The keys of each decode's sequence, summed.
    pub decode_keys: u64,
    /// Those of them on a page that another decode of the same step has too.
    pub shared_decode_keys: u64,
    /// Tokens that went through decode. A request's first output token comes from its prefill.
    pub decode_tokens: u64,
    /// Tokens in the buckets of prefill, padding included.
    pub padded_prompt_tokens: u64,
    /// Tokens in the buckets of decode, padding included.
    pub padded_decode_tokens: u64,
    /// The keys of every pass.
    pub keys: u64,
    /// The keys that those passes' buckets have room for.
    pub padded_keys: u128,
    /// How long requests wait, by the prices, if they have arrival times.
    pub latency: Option<Latency>,
    /// Passes of prefill in which several prompts shared a row.
    pub merged_groups: u64,
    /// Passes of prefill in which several prompts each had a row.
    pub padded_groups: u64,
    /// The cost model's total for prefill.
    pub prefill_cost: f64,
    /// The cost model's total for decode.
    pub decode_cost: f64,
    /// The buckets that were warmed up.
    pub bucket_set: BucketSet,
    /// Each bucket that was used, with its number of passes.
    pub buckets_used: BTreeMap<Bucket, u64>,
    /// The most pages in use at once, for each of the model's kinds of layer. Empty for an encoder.
    pub peak_pages: Vec<usize>,
    /// The most slots of a linear layer's states in use at once, by requests and cached prefixes.
    pub peak_states: usize,
    /// KV caches that were allocated. If fewer than the layers, like layers took turns with them.
    pub caches: usize,
    /// Misses of the program cache, those that were served from disk included.
    pub programs_compiled: u64,
    /// Programs that came from a cache on disk.
    pub disk_hits: u64,
    /// Programs that the warm-up missed.
    pub compiles_after_warm_up: u64,
    /// Time spent compiling.
    pub compile_time: Duration,
    /// Tokens whose output was compared with the f64 reference, and passed.
    pub spot_checks: u64,
    /// The largest error in those, over the error allowed.
    pub worst_share_of_tolerance: f64,
    /// Each step's time to plan, append and attend. Making and checking tensors is not counted.
    pub step_times: Times,
}

impl Report {
    /// Counts and prices the steps in these buckets, and runs nothing.
    pub(super) fn survey(
        schedule: &Schedule,
        bucket_set: BucketSet,
        layout: Option<Layout>,
    ) -> Result<Self> {
        let mut report = Self { requests: schedule.jobs.len(), bucket_set, ..Self::default() };
        for step in schedule.steps() {
            report.count_step(&step, &pass::split(&step, &report.bucket_set, layout)?);
            let decoding = step.decodes.iter().map(|chunk| chunk.request);
            report.shared_decode_keys += schedule.prefixes.shared_keys(decoding);
        }
        Ok(report)
    }

    fn count_step(&mut self, step: &Scheduled, passes: &[Pass<'_>]) {
        self.steps += 1;
        let cached: u64 = step.prefixes.resumed.iter().map(|link| link.keys as u64).sum();
        self.cached_prompt_tokens += cached;
        self.decode_keys += shape(&step.decodes).keys as u64;
        self.keys += (shape(&step.decodes).keys + shape(&step.prompts).keys) as u64;
        self.prompt_tokens +=
            cached + step.prompts.iter().map(|chunk| chunk.tokens as u64).sum::<u64>();
        self.decode_tokens += step.decodes.len() as u64;
        // Summing a step apart keeps rounding from ever putting a cheaper grouping's total higher.
        let mut prefill_cost = 0.0;
        for Pass { group, is_prefill, .. } in passes {
            *self.buckets_used.entry(group.bucket()).or_default() += 1;
            self.padded_keys += group.bucket().keys as u128;
            if !is_prefill {
                self.padded_decode_tokens += group.bucket().tokens as u64;
                self.decode_cost += group.cost();
                continue;
            }
            prefill_cost += group.cost();
            self.padded_prompt_tokens += group.bucket().tokens as u64;
            match (group.prompts().len(), group.layout()) {
                (1, _) => {}
                (_, Layout::Merged) => self.merged_groups += 1,
                _ => self.padded_groups += 1,
            }
        }
        self.prefill_cost += prefill_cost;
    }

    /// Prefill's extra tokens over its real ones.
    pub fn padding(&self) -> f64 {
        let computed = self.prompt_tokens - self.cached_prompt_tokens;
        (self.padded_prompt_tokens - computed) as f64 / computed.max(1) as f64
    }

    /// Decode's extra tokens over its real ones.
    pub fn decode_padding(&self) -> f64 {
        (self.padded_decode_tokens - self.decode_tokens) as f64 / self.decode_tokens.max(1) as f64
    }

    /// The buckets' room for keys that their passes lack, over the real keys. A dense device pays for it.
    pub fn key_padding(&self) -> f64 {
        (self.padded_keys - u128::from(self.keys)) as f64 / self.keys.max(1) as f64
    }

    /// The lengths of the set's merged rows, rising.
    pub fn row_lengths(&self) -> Vec<usize> {
        self.sizes(|bucket| bucket.query_len == bucket.tokens && bucket.tokens > 1)
    }

    /// The numbers of sequences in the set's buckets for decode, rising.
    pub fn decode_sizes(&self) -> Vec<usize> {
        self.sizes(|bucket| bucket.query_len == 1)
    }

    fn sizes(&self, is_wanted: fn(&&Bucket) -> bool) -> Vec<usize> {
        let sizes = self.bucket_set.buckets().iter().filter(is_wanted).map(|bucket| bucket.tokens);
        sizes.sorted().dedup().collect()
    }

    /// The share of the decodes' keys that several of them have, and so are read once for all.
    pub fn keys_read_once(&self) -> f64 {
        self.shared_decode_keys as f64 / self.decode_keys.max(1) as f64
    }

    /// The cost model's total.
    pub fn cost(&self) -> f64 {
        self.prefill_cost + self.decode_cost
    }

    /// Real tokens of prefill and decode, over the time of all the steps.
    pub fn tokens_per_s(&self) -> f64 {
        let time = self.step_times.total().max(Duration::from_nanos(1));
        (self.prompt_tokens + self.decode_tokens) as f64 / time.as_secs_f64()
    }
}
