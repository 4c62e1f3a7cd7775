//! Continuous batching: which tokens of which requests each step serves.
//!
//! It depends on neither the buckets nor the layout of prefill, so those are compared on equal steps.

use std::iter::{Enumerate, Peekable};

use heedful::{
    Bucket, Error, Result, Spec,
    limits::MAX_PAGES,
    model::{Model, TokenLimits},
};

use super::Options;
use crate::trace::Request;

/// The size of a layer's cache, unless a request needs more or the user says otherwise.
const DEFAULT_CACHE_BYTES: usize = 256 << 20;

/// The new tokens of one request in one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk {
    pub request: usize,
    /// The request's tokens in earlier steps.
    pub context: usize,
    pub tokens: usize,
    pub is_last: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Step {
    pub decodes: Vec<Chunk>,
    pub prompts: Vec<Chunk>,
    /// The pages that the step's requests will hold once each is at its full length.
    reserved_pages: usize,
}

/// The most that any step asks for, axis by axis.
#[derive(Debug, Clone, Copy, Default)]
pub struct Demand {
    pub decode: Bucket,
    pub prefill: Bucket,
    /// Cached keys, summed over a step's prompts.
    pub prefill_context: usize,
    /// Keys in one sequence.
    pub seq_len: usize,
    /// Requests in one step.
    pub requests: usize,
    pub pages: usize,
}

/// A trace that has been checked against its limits.
pub struct Schedule {
    jobs: Vec<Job>,
    limits: TokenLimits,
    budget: usize,
    max_seqs: usize,
    pages: usize,
    /// An encoder's tokens all see each other, so its prompts cannot be cut.
    whole_prompts: bool,
}

#[derive(Debug, Clone, Copy)]
struct Job {
    prompt: usize,
    /// All that goes through the model: the last token of the output never does.
    tokens: usize,
    pages: usize,
}

impl Schedule {
    pub fn new(model: &Model, requests: &[Request], options: &Options) -> Result<Self> {
        let has_cache = !model.is_encoder();
        let output = |request: &Request| if has_cache { request.output_tokens } else { 0 };
        let totals = requests.iter().map(|r| r.prompt_tokens.saturating_add(output(r)));
        let max_total = limit("max_total_tokens", "tokens", options.max_total_tokens, totals)?;
        let prompts = requests.iter().map(|request| request.prompt_tokens);
        let max_input =
            limit("max_input_tokens", "prompt tokens", options.max_input_tokens, prompts)?;
        let max_total = options.max_total_tokens.unwrap_or(max_total.max(max_input));
        let limits = TokenLimits::new(max_input, max_total)?;

        let job = |request: &Request| {
            let tokens = request.prompt_tokens + output(request).saturating_sub(1);
            let pages = if has_cache { tokens.div_ceil(options.page_size) } else { 0 };
            Job { prompt: request.prompt_tokens, tokens, pages }
        };
        let jobs: Vec<_> = requests.iter().map(job).collect();
        let longest = limit("pages", "pages", options.pages, jobs.iter().map(|job| job.pages))?;
        // The number of layers plays no part, so that it changes neither steps nor programs.
        let widest = model.kinds().iter().map(|kind| page_bytes(&kind.spec)).max().unwrap_or(0);
        let affordable = (DEFAULT_CACHE_BYTES as u64 / widest.max(1)) as usize;
        Ok(Self {
            jobs,
            limits,
            budget: options.max_batch_tokens,
            max_seqs: options.max_seqs,
            pages: options.pages.unwrap_or(longest.max(affordable).min(MAX_PAGES)),
            whole_prompts: !has_cache,
        })
    }

    pub fn token_limits(&self) -> TokenLimits {
        self.limits
    }

    pub fn steps(&self) -> Steps<'_> {
        let waiting = self.jobs.iter().enumerate().peekable();
        Steps { schedule: self, waiting, running: Vec::new() }
    }

    pub fn demand(&self) -> Demand {
        let seq_len = self.jobs.iter().map(|job| job.tokens).max().unwrap_or(0);
        let mut most = Demand { seq_len, ..Demand::default() };
        for step in self.steps() {
            let prefill = shape(&step.prompts);
            most.decode = envelope(most.decode, shape(&step.decodes));
            most.prefill = envelope(most.prefill, prefill);
            most.prefill_context = most.prefill_context.max(prefill.keys - prefill.tokens);
            most.requests = most.requests.max(step.decodes.len() + step.prompts.len());
            most.pages = most.pages.max(step.reserved_pages);
        }
        most
    }
}

/// The limit that was given, if every request is within it, or else the largest size.
fn limit(
    name: &str,
    unit: &str,
    given: Option<usize>,
    sizes: impl Iterator<Item = usize>,
) -> Result<usize> {
    let (largest, number) = sizes.zip(1usize..).max().unwrap_or_default();
    match given {
        Some(limit) if limit < largest => Err(Error::Invalid(format!(
            "{name} is {limit}, but request {number} of the trace needs {largest} {unit}"
        ))),
        _ => Ok(given.unwrap_or(largest.max(1))),
    }
}

/// The size of one page of K and V.
pub fn page_bytes(spec: &Spec) -> u64 {
    let per_head = spec.head_dim * spec.k_dtype.size() + spec.v_head_dim * spec.v_dtype.size();
    spec.page_size.unwrap_or(0) as u64 * (spec.kv_heads * per_head) as u64
}

pub fn shape(chunks: &[Chunk]) -> Bucket {
    let mut shape = Bucket::new(chunks.len(), 0, 0, 0);
    for chunk in chunks {
        shape.tokens += chunk.tokens;
        shape.query_len = shape.query_len.max(chunk.tokens);
        shape.keys += chunk.context + chunk.tokens;
    }
    shape
}

/// The smallest bucket that covers both.
pub fn envelope(a: Bucket, b: Bucket) -> Bucket {
    let (seqs, tokens) = (a.seqs.max(b.seqs), a.tokens.max(b.tokens));
    Bucket::new(seqs, tokens, a.query_len.max(b.query_len), a.keys.max(b.keys))
}

pub struct Steps<'a> {
    schedule: &'a Schedule,
    waiting: Peekable<Enumerate<std::slice::Iter<'a, Job>>>,
    /// Each request that has been admitted and is not finished, with its tokens so far.
    running: Vec<(usize, usize)>,
}

impl Steps<'_> {
    /// Gives a request its next tokens, and takes them from the budget.
    fn advance(&self, (request, context): (usize, usize), step: &mut Step, budget: &mut usize) {
        let job = self.schedule.jobs[request];
        let (chunks, tokens) = match job.prompt.saturating_sub(context) {
            0 => (&mut step.decodes, 1),
            left if self.schedule.whole_prompts => (&mut step.prompts, left),
            left => (&mut step.prompts, left.min(*budget)),
        };
        chunks.push(Chunk { request, context, tokens, is_last: context + tokens == job.tokens });
        step.reserved_pages += job.pages;
        *budget = budget.saturating_sub(tokens);
    }

    /// The next request in order, if the step has room for it.
    ///
    /// Its pages are reserved in full, so no request is ever preempted.
    fn admit(&mut self, step: &Step, budget: usize) -> Option<usize> {
        while self.waiting.next_if(|(_, job)| job.tokens == 0).is_some() {}
        let (schedule, seqs) = (self.schedule, step.decodes.len() + step.prompts.len());
        let has_room = |(_, job): &(usize, &Job)| {
            let least = if schedule.whole_prompts && seqs > 0 { job.prompt } else { 1 };
            least <= budget
                && seqs < schedule.max_seqs
                && step.reserved_pages + job.pages <= schedule.pages
        };
        self.waiting.next_if(has_room).map(|(request, _)| request)
    }
}

impl Iterator for Steps<'_> {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let (mut step, mut budget) = (Step::default(), self.schedule.budget);
        // Each of these had a token of the last budget, and only the last can be in prefill, so
        // each gets a token of this one.
        for &running in &self.running {
            self.advance(running, &mut step, &mut budget);
        }
        while let Some(request) = self.admit(&step, budget) {
            self.advance((request, 0), &mut step, &mut budget);
        }
        let unfinished = step.decodes.iter().chain(&step.prompts).filter(|chunk| !chunk.is_last);
        self.running.clear();
        self.running.extend(unfinished.map(|chunk| (chunk.request, chunk.context + chunk.tokens)));
        (budget < self.schedule.budget).then_some(step)
    }
}
