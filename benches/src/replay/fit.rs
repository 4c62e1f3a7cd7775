//! Fits a bucket set to the steps that an engine makes of a trace.

use std::path::Path;

use heedful::{
    Bucket, Result,
    bucket::{BucketSet, CostModel, Ladder},
    model::Model,
};

use super::{
    Options, Report, pass, plot,
    schedule::{Schedule, Step, envelope},
    served,
};
use crate::trace::Request;

/// The steps that an engine makes of a trace, to which bucket sets can be fitted.
///
/// ```
/// use heedful_benches::replay::{self, Options, Traffic};
///
/// let requests = Vec::from_iter(replay::builtin_trace().take(100));
/// let traffic = Traffic::new(&replay::builtin_model()?, &requests, &Options::default())?;
/// let fit = traffic.fit(8, 128, 4)?;
/// assert_eq!(fit.prefill.values().last(), Some(&2048));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Traffic {
    /// The steps that have prompts, without their decodes.
    prefills: Vec<Step>,
    /// How many decodes each step has.
    decodes: Vec<usize>,
    limits: Bucket,
    /// The most keys that one sequence may have.
    seq_len: usize,
    costs: CostModel,
}

/// A bucket set that was fitted to [`Traffic`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Fit {
    /// A bucket for each value of the two ladders.
    pub set: BucketSet,
    /// The lengths of the row that a step's prompts are merged in. The last is the token budget.
    pub prefill: Ladder,
    /// The numbers of sequences in decode. It is empty for an encoder.
    pub decode: Ladder,
    /// Prefill's extra tokens over its real ones, as a replay with the set reports it.
    pub padding: f64,
    /// Decode's extra tokens over its real ones.
    pub decode_padding: f64,
}

impl Traffic {
    /// Schedules `requests` as [`run`](super::run) would, and runs nothing.
    ///
    /// A fitted set covers any step within the options' `max_batch_tokens`, `max_seqs` and
    /// `max_total_tokens`. Without the last, it has room for `max_seqs` requests as long as the
    /// trace's longest, or for a full cache if that is more.
    pub fn new(model: &Model, requests: &[Request], options: &Options) -> Result<Self> {
        let model = served(model, options)?;
        let schedule = Schedule::new(&model, requests, options)?;
        let (demand, stated) = (schedule.demand(), schedule.token_limits());

        // An encoder's prompt is never cut, even if it is longer than the budget.
        let uncut = if model.is_encoder() { stated.max_input_tokens() } else { 0 };
        let tokens = options.max_batch_tokens.max(uncut);
        let seqs = options.max_seqs.min(tokens);
        let all_at_their_longest = seqs.saturating_mul(stated.max_total_tokens());
        let keys = match options.max_total_tokens {
            _ if model.is_encoder() => tokens,
            Some(_) => all_at_their_longest,
            None => all_at_their_longest.max(schedule.pages().saturating_mul(options.page_size)),
        };
        let limits = Bucket::new(seqs, tokens, tokens, keys);
        let limits = envelope(limits, envelope(demand.prefill, demand.decode));

        let (mut prefills, mut decodes) = (Vec::new(), Vec::new());
        for mut step in schedule.steps() {
            decodes.push(std::mem::take(&mut step.decodes).len());
            prefills.extend((!step.prompts.is_empty()).then_some(step));
        }
        if model.is_encoder() {
            decodes.clear();
        }
        let (seq_len, costs) =
            (options.max_total_tokens, CostModel::for_spec(&model.kinds()[0].spec));
        Ok(Self { prefills, decodes, limits, seq_len: seq_len.unwrap_or(keys), costs })
    }

    /// The set whose `count` lengths of prefill, each a multiple of `step`, and `decode_count`
    /// sizes of decode pad these steps least.
    pub fn fit(&self, count: usize, step: usize, decode_count: usize) -> Result<Fit> {
        let limits = self.limits;
        let prefill = ending_at(limits.tokens, self.prefill_tokens(), count, step)?;
        let decode = match self.decodes.is_empty() {
            true => Ladder::new([])?,
            false => ending_at(limits.seqs, self.decodes.iter().copied(), decode_count, 1)?,
        };
        let bucket = |seqs: usize, tokens, query_len| {
            Bucket::new(seqs, tokens, query_len, limits.keys.min(seqs.saturating_mul(self.seq_len)))
        };
        let rows = prefill.values().iter().map(|&len| bucket(limits.seqs.min(len), len, len));
        let decodes = decode.values().iter().map(|&seqs| bucket(seqs, seqs, 1));
        let set =
            BucketSet::builder(limits).costs(self.costs).buckets(rows.chain(decodes)).build()?;

        let mut report = Report::new(0, set);
        for step in &self.prefills {
            report.count_step(step, &pass::split(step, &report.bucket_set, None)?);
        }
        let (padding, decode_padding) =
            (report.padding(), decode.padding(self.decodes.iter().copied())?);
        Ok(Fit { set: report.bucket_set, prefill, decode, padding, decode_padding })
    }

    /// Writes an SVG file of the steps' prompt tokens against the fit's ladder of prefill.
    pub fn plot(&self, path: &Path, fit: &Fit) -> Result<()> {
        let (lengths, buckets) =
            (Vec::from_iter(self.prefill_tokens()), fit.prefill.values().len());
        let (steps, percent) = (lengths.len(), 100.0 * fit.padding);
        let title = format!("{buckets} buckets pad {steps} steps of prefill by {percent:.1}%");
        plot::write(path, [&title, "prompt tokens in a step", "steps"], &fit.prefill, &lengths)
    }

    fn prefill_tokens(&self) -> impl Iterator<Item = usize> {
        self.prefills.iter().map(|step| step.prompts.iter().map(|chunk| chunk.tokens).sum())
    }
}

/// A fitted ladder whose last value is `limit`, whether or not any size comes near it.
fn ending_at(
    limit: usize,
    sizes: impl Iterator<Item = usize>,
    count: usize,
    step: usize,
) -> Result<Ladder> {
    let fitted = Ladder::fitted(sizes.chain([limit]), count, step)?;
    Ladder::new(fitted.values().iter().map(|&value| value.min(limit)))
}
