//! Continuous batching: which tokens of which requests each step serves.
//!
//! Its clock runs as if nothing were padded. So the steps depend on neither the buckets nor the
//! layout of prefill, and those are compared on equal terms.

use heedful::{
    Bucket, Result,
    bucket::CostModel,
    ensure,
    limits::MAX_PAGES,
    model::{Kind, Layer, Model, TokenLimits},
};

use super::{
    Options,
    prefixes::{Changes, PrefixCache, Prefixes},
};
use crate::{key_bytes, trace::Request};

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

/// What one step serves.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scheduled {
    pub decodes: Vec<Chunk>,
    pub prompts: Vec<Chunk>,
    pub prefixes: Changes,
    /// The pages that the step's requests will hold alone, once each is at its full length.
    reserved_pages: usize,
    /// The pages of cached prefixes, in use or not.
    prefix_pages: usize,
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
    /// Those of the pages that hold cached prefixes.
    pub prefix_pages: usize,
}

/// A trace that has been checked against its limits.
pub struct Schedule {
    pub jobs: Vec<Job>,
    pub prefixes: Prefixes,
    pub limits: TokenLimits,
    budget: usize,
    max_seqs: usize,
    /// The pages of a layer's cache.
    pub pages: usize,
    /// An encoder's tokens all see each other, so its prompts cannot be cut.
    whole_prompts: bool,
    costs: CostModel,
    cost_per_s: f64,
    pub demand: Demand,
}

#[derive(Debug, Clone, Copy)]
pub struct Job {
    /// In seconds, at the rate that was asked for.
    arrival: f64,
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
            let arrival = request.arrival.as_secs_f64() / options.rate;
            Job { arrival, prompt: request.prompt_tokens, tokens, pages }
        };
        let jobs: Vec<_> = requests.iter().map(job).collect();
        let longest = limit("pages", "pages", options.pages, jobs.iter().map(|job| job.pages))?;
        // The number of layers plays no part, so that it changes neither steps nor programs.
        let widest = model.kinds().iter().map(|kind| page_bytes(model, kind)).max().unwrap_or(0);
        let affordable = (DEFAULT_CACHE_BYTES as u64 / widest.max(1)) as usize;
        let schedule = Self {
            jobs,
            prefixes: Prefixes::new(if has_cache { requests } else { &[] }, options)?,
            limits,
            budget: options.max_batch_tokens,
            max_seqs: options.max_seqs,
            pages: options.pages.unwrap_or(longest.max(affordable).min(MAX_PAGES)),
            whole_prompts: !has_cache,
            costs: options.unpadded_costs(model),
            cost_per_s: options.tokens_per_s,
            demand: Demand::default(),
        };
        Ok(Self { demand: schedule.largest_steps(), ..schedule })
    }

    /// Whether any request comes after the start.
    pub fn is_timed(&self) -> bool {
        self.jobs.iter().any(|job| job.arrival > 0.0)
    }

    pub fn steps(&self) -> Steps<'_> {
        self.steps_at(1.0)
    }

    /// The steps if requests came `rate` times as fast.
    pub fn steps_at(&self, rate: f64) -> Steps<'_> {
        let (cache, running) = (PrefixCache::new(&self.prefixes), Vec::new());
        Steps { schedule: self, rate, now: 0.0, spent: 0.0, next_request: 0, running, cache }
    }

    /// The pages that a request shares with no other.
    fn own_pages(&self, request: usize) -> usize {
        self.jobs[request].pages - self.prefixes.pages_of(request)
    }

    /// An engine that padding has slowed falls behind, so the steps of a backlog count too.
    fn largest_steps(&self) -> Demand {
        let seq_len = self.jobs.iter().map(|job| job.tokens).max().unwrap_or(0);
        let mut most = Demand { seq_len, ..Demand::default() };
        let backlog = self.is_timed().then(|| self.steps_at(f64::INFINITY));
        if backlog.is_some() {
            // Whatever the pace, a prompt's chunk is within this.
            let longest = self.jobs.iter().map(|job| job.prompt).max().unwrap_or(0);
            let chunk = if self.whole_prompts { longest } else { longest.min(self.budget) };
            most.prefill = Bucket::new(1, chunk, chunk, seq_len);
        }
        for step in self.steps().chain(backlog.into_iter().flatten()) {
            let prefill = shape(&step.prompts);
            most.decode = envelope(most.decode, shape(&step.decodes));
            most.prefill = envelope(most.prefill, prefill);
            most.prefill_context = most.prefill_context.max(prefill.keys - prefill.tokens);
            most.requests = most.requests.max(step.decodes.len() + step.prompts.len());
            most.pages = most.pages.max(step.reserved_pages + step.prefix_pages);
            most.prefix_pages = most.prefix_pages.max(step.prefix_pages);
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
    let limit = given.unwrap_or(largest.max(1));
    ensure!(
        limit >= largest,
        "{name} is {limit}, but request {number} of the trace needs {largest} {unit}"
    );
    Ok(limit)
}

pub fn first_layer<'a>(model: &'a Model, kind: &Kind) -> &'a Layer {
    model.layers().iter().find(|layer| layer.kind() == *kind).expect("a kind has a layer")
}

/// The size of one page of K and V, in the model's layers of one kind.
pub fn page_bytes(model: &Model, kind: &Kind) -> u64 {
    let key_bytes = key_bytes(&kind.spec, first_layer(model, kind).latent);
    kind.spec.page_size.unwrap_or(0) as u64 * key_bytes as u64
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
    rate: f64,
    /// The seconds since the first request came.
    now: f64,
    /// The cost of the steps so far.
    pub spent: f64,
    next_request: usize,
    /// Each request that has been admitted and is not finished, with its tokens so far.
    running: Vec<(usize, usize)>,
    cache: PrefixCache<'a>,
}

impl Steps<'_> {
    /// Gives a request its next tokens, and takes them from the budget.
    fn advance(
        &self,
        (request, context): (usize, usize),
        step: &mut Scheduled,
        budget: &mut usize,
    ) {
        let job = self.schedule.jobs[request];
        let (chunks, tokens) = match job.prompt.saturating_sub(context) {
            0 => (&mut step.decodes, 1),
            left if self.schedule.whole_prompts => (&mut step.prompts, left),
            left => (&mut step.prompts, left.min(*budget)),
        };
        chunks.push(Chunk { request, context, tokens, is_last: context + tokens == job.tokens });
        step.reserved_pages += self.schedule.own_pages(request);
        *budget = budget.saturating_sub(tokens);
    }

    /// The next request in order, if the step has room for it, and the keys of it that are cached.
    ///
    /// Its pages are reserved in full, so no request is ever preempted.
    fn admit(&mut self, step: &mut Scheduled, budget: usize) -> Option<(usize, usize)> {
        let (schedule, seqs) = (self.schedule, step.decodes.len() + step.prompts.len());
        while schedule.jobs.get(self.next_request)?.tokens == 0 {
            self.next_request += 1;
        }
        let request = self.next_request;
        if seqs == 0 {
            self.now = self.now.max(self.arrival(request));
        }
        let least =
            if schedule.whole_prompts && seqs > 0 { schedule.jobs[request].prompt } else { 1 };
        if least > budget || seqs >= schedule.max_seqs || self.arrival(request) > self.now {
            return None;
        }
        let room = schedule.pages.checked_sub(step.reserved_pages + schedule.own_pages(request))?;
        let cached = self.cache.acquire(request, room, &mut step.prefixes)?;
        self.next_request += 1;
        Some((request, cached))
    }

    fn arrival(&self, request: usize) -> f64 {
        self.schedule.jobs[request].arrival / self.rate
    }

    /// Moves the clock on by the seconds that `cost` takes, and gives them.
    pub fn spend(&mut self, cost: f64) -> f64 {
        let seconds = cost / self.schedule.cost_per_s;
        (self.spent, self.now) = (self.spent + cost, self.now + seconds);
        seconds
    }

    /// The seconds since its request came, if `chunk` gives that request's first token.
    pub fn wait_for_first_token(&self, chunk: &Chunk) -> Option<f64> {
        let is_first =
            chunk.context + chunk.tokens == self.schedule.jobs[chunk.request].prompt.max(1);
        is_first.then(|| self.now - self.arrival(chunk.request))
    }

    /// The next step. It takes no time until its cost is [spent](Self::spend).
    pub fn cut(&mut self) -> Option<Scheduled> {
        let (mut step, mut budget) = (Scheduled::default(), self.schedule.budget);
        // Each of these had a token of the last budget, and only the last can be in prefill, so
        // each gets a token of this one.
        for &running in &self.running {
            self.advance(running, &mut step, &mut budget);
        }
        while let Some(admitted) = self.admit(&mut step, budget) {
            self.advance(admitted, &mut step, &mut budget);
        }
        step.prefix_pages = self.cache.pages();
        for chunk in &step.prompts {
            self.cache.store(chunk.request, chunk.context + chunk.tokens, &mut step.prefixes);
        }
        for chunk in step.decodes.iter().chain(&step.prompts).filter(|chunk| chunk.is_last) {
            self.cache.release(chunk.request);
        }
        let unfinished = step.decodes.iter().chain(&step.prompts).filter(|chunk| !chunk.is_last);
        self.running.clear();
        self.running.extend(unfinished.map(|chunk| (chunk.request, chunk.context + chunk.tokens)));
        (budget < self.schedule.budget).then_some(step)
    }
}

impl Iterator for Steps<'_> {
    type Item = Scheduled;

    fn next(&mut self) -> Option<Scheduled> {
        let step = self.cut()?;
        for chunks in [&step.decodes, &step.prompts].into_iter().filter(|it| !it.is_empty()) {
            let pairs = chunks.iter().map(|it| it.tokens as u64 * (it.context + it.tokens) as u64);
            self.spend(self.schedule.costs.cost(&shape(chunks), pairs.sum()));
        }
        Some(step)
    }
}
