//! Continuous batching: a waiting prompt starts as soon as a running one ends and frees its pages.
//!
//! A prompt is read once, however many samples it has: they fork from the first, and share its pages.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use heedful::{
    Bucket, Cpu, ModelCache, Spec, WarmUp,
    bucket::{BucketSet, Ladder},
    prefill::{self, Group, Layout, Prompt},
};

use crate::{llama::Llama, sampler::Sampler};

const PAGE_SIZE: usize = 16;
/// The most tokens in a pass. A longer prompt is cut into chunks, with decode steps between them.
const PASS_TOKENS: usize = 512;
/// A merged pass is padded to a multiple of this.
const TOKEN_STEP: usize = 16;

#[derive(Clone, Copy)]
pub struct Settings {
    /// The most prompts in progress, each with all its samples.
    pub max_batch: usize,
    pub max_tokens: usize,
    pub samples: usize,
    pub temperature: f32,
    pub seed: u64,
}

#[derive(Clone, Default)]
pub struct Answer {
    pub tokens: Vec<u32>,
    pub has_ended: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub tokens: usize,
    pub time: Duration,
}

struct Request {
    id: u64,
    prompt_len: usize,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    sampler: Sampler,
}

impl Request {
    fn new(id: u64, prompt: Vec<u32>, settings: &Settings) -> Self {
        let sampler = Sampler::new(settings.temperature, settings.seed.rotate_left(32) ^ id);
        Self { id, prompt_len: prompt.len(), tokens: prompt, sampler }
    }
}

pub struct Engine<'a> {
    model: &'a Llama,
    buckets: BucketSet,
    cache: ModelCache<Cpu>,
    waiting: VecDeque<Request>,
    running: Vec<Request>,
    settings: Settings,
    /// One for each request: sample after sample, prompt after prompt.
    pub answers: Vec<Answer>,
    pub prefill: Pace,
    pub decode: Pace,
}

impl<'a> Engine<'a> {
    /// Allocates the cache and compiles every program, so that serving does neither.
    pub fn new(
        model: &'a Llama,
        spec: Spec,
        prompts: Vec<Vec<u32>>,
        settings: Settings,
    ) -> Result<Self> {
        let Settings { max_batch, max_tokens, samples, .. } = settings;
        let seqs = max_batch.min(prompts.len()) * samples;
        ensure!(
            seqs <= PASS_TOKENS,
            "{seqs} answers would be in progress, but a pass holds {PASS_TOKENS}: lower --max-batch"
        );
        let limit = model.config.max_position_embeddings;
        for (index, len) in prompts.iter().map(Vec::len).enumerate() {
            ensure!(len > 0, "prompt {index} has no tokens");
            ensure!(
                len + max_tokens <= limit,
                "prompt {index} has {len} tokens and --max-tokens is {max_tokens}, but the model \
                 holds {limit} in all"
            );
        }
        // The cache holds the longest requests together, so none ever has to wait for a page.
        let mut lens = Vec::from_iter(prompts.iter().map(Vec::len));
        lens.sort_unstable();
        let (mut pages, mut keys) = (0, PASS_TOKENS);
        for len in lens.iter().rev().take(max_batch) {
            let shared = (len - 1) / PAGE_SIZE;
            pages += shared + samples * ((len + max_tokens).div_ceil(PAGE_SIZE) - shared);
            keys += samples * (len + max_tokens);
        }

        let (tokens, all_keys) =
            (Ladder::linear(TOKEN_STEP, TOKEN_STEP, PASS_TOKENS)?, Ladder::new([keys])?);
        let buckets = BucketSet::builder(Bucket::new(seqs, PASS_TOKENS, PASS_TOKENS, keys))
            .decode(&Ladder::new([seqs])?, &all_keys)
            .merged_prefill(&tokens, &all_keys)
            .build()?;
        let (runtime, spec) = (heedful_candle::cpu::runtime()?, spec.paged(PAGE_SIZE));
        runtime.warm_up([spec], &buckets, WarmUp::new())?;
        let layers = model.config.layers(spec);
        let cache = ModelCache::builder(runtime, &layers).pages(pages).buckets(&buckets).build()?;

        let request = |(prompt, id)| Request::new(id, prompt, &settings);
        Ok(Self {
            model,
            cache,
            answers: vec![Answer::default(); prompts.len() * samples],
            waiting: prompts.into_iter().zip((0..).step_by(samples)).map(request).collect(),
            running: Vec::new(),
            buckets,
            settings,
            prefill: Pace::default(),
            decode: Pace::default(),
        })
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Reads the next chunk of each unread prompt, and adds a token to every other answer.
    pub fn step(&mut self) -> Result<()> {
        let Settings { max_batch, samples, .. } = self.settings;
        let prompts = BTreeSet::from_iter(self.running.iter().map(|r| r.id / samples as u64));
        let admitted = self.waiting.len().min(max_batch - prompts.len());
        self.running.extend(self.waiting.drain(..admitted));
        let (reading, answering): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|&i| self.cached(i) < self.running[i].prompt_len);

        let chunks = Vec::from_iter(
            reading.iter().map(|&i| Prompt::new(self.next_chunk(i).len()).after(self.cached(i))),
        );
        for group in prefill::group_as(Layout::Merged, &chunks, &self.buckets)? {
            let (started, members) =
                (Instant::now(), Vec::from_iter(group.prompts().map(|p| reading[p])));
            self.prefill.tokens += members.iter().map(|&i| self.next_chunk(i).len()).sum::<usize>();
            let logits = self.prefill(&group, &reading)?;
            self.sample(&members, logits)?;
            self.prefill.time += started.elapsed();
        }
        if !answering.is_empty() {
            let started = Instant::now();
            let logits = self.decode(&answering)?;
            self.sample(&answering, logits)?;
            self.decode.tokens += answering.len();
            self.decode.time += started.elapsed();
        }

        for ended in self.running.extract_if(.., |r| self.answers[r.id as usize].has_ended) {
            self.cache.free(ended.id);
        }
        Ok(())
    }

    /// How many of a running request's tokens have keys in the cache.
    fn cached(&self, index: usize) -> usize {
        self.cache.seq_len(self.running[index].id)
    }

    fn next_chunk(&self, index: usize) -> &[u32] {
        let unread = &self.running[index].tokens[self.cached(index)..];
        &unread[..unread.len().min(PASS_TOKENS)]
    }

    /// The group's chunks lie end to end in one row, and cannot see each other.
    fn prefill(&mut self, group: &Group, reading: &[usize]) -> Result<Vec<Vec<f32>>> {
        let mut tokens = vec![0; group.shape().iter().product()];
        for (prompt, first) in group.prompts().zip(group.first_token_indices()) {
            let chunk = self.next_chunk(reading[prompt]);
            tokens[first..][..chunk.len()].copy_from_slice(chunk);
        }
        let step = self.cache.step_in(group, |prompt| self.running[reading[prompt]].id)?;
        self.model.logits(step, &tokens, &group.last_token_indices())
    }

    fn decode(&mut self, answering: &[usize]) -> Result<Vec<Vec<f32>>> {
        let requests = || answering.iter().map(|&index| &self.running[index]);
        let tokens = Vec::from_iter(requests().flat_map(|request| request.tokens.last().copied()));
        let step = self.cache.step(&Vec::from_iter(requests().map(|request| (request.id, 1))))?;
        self.model.logits(step, &tokens, &Vec::from_iter(0..tokens.len()))
    }

    fn sample(&mut self, members: &[usize], logits: Vec<Vec<f32>>) -> Result<()> {
        for (&index, logits) in members.iter().zip(logits) {
            // What would follow a chunk in the middle of a prompt is of no use.
            if self.next_chunk(index).is_empty() {
                self.fork_samples(index)?;
                let request = &mut self.running[index];
                let token = request.sampler.choose(&logits);
                request.tokens.push(token);
                let answer = &mut self.answers[request.id as usize];
                answer.tokens.push(token);
                answer.has_ended = Some(token) == self.model.config.eos_token_id
                    || answer.tokens.len() == self.settings.max_tokens;
            }
        }
        Ok(())
    }

    /// Starts a prompt's other samples, if this is the first and has just read the prompt.
    ///
    /// Each takes back the prompt's last token, so that reading it again gives its first logits.
    fn fork_samples(&mut self, index: usize) -> Result<()> {
        let Request { id, prompt_len, ref tokens, .. } = self.running[index];
        let samples = self.settings.samples as u64;
        if id.is_multiple_of(samples) && tokens.len() == prompt_len {
            let prompt = tokens.clone();
            for sample in id + 1..id + samples {
                self.cache.fork(id, sample)?;
                self.cache.truncate(sample, prompt_len - 1)?;
                self.running.push(Request::new(sample, prompt.clone(), &self.settings));
            }
        }
        Ok(())
    }
}
