//! Fits a bucket set to the steps that an engine makes of a trace.

mod cover;
mod shapes;

use heedful::{
    Bucket, Result,
    bucket::{BucketSet, Ladder, MAX_BUCKETS},
    limits::check_range,
    model::Model,
};

pub use self::shapes::Grid;
use self::shapes::{Load, Shapes};
use super::{
    Buckets, Options, Report, buckets, plot,
    schedule::{Schedule, shape},
};
use crate::{picture, trace::Request};

/// Traffic is never just as it was traced. So other loads count too, each by this share.
const LIGHTER: (f64, f64) = (0.25, 0.25);
const BACKLOG: (f64, f64) = (f64::INFINITY, 0.25);
const ALONE: f64 = 0.1;
/// About this many requests are served alone.
const LONE_REQUESTS: usize = 256;
/// Prompts are grouped by the buckets, and buckets are chosen for the groups, so the two take turns.
const ROUNDS: usize = 4;

/// The steps that an engine makes of a trace, to which bucket sets can be fitted.
///
/// ```
/// use heedful_benches::replay::{self, Grid, Options, Traffic};
///
/// let requests = Vec::from_iter(replay::builtin_trace().take(100));
/// let (model, options) = (replay::builtin_model()?, Options::default());
/// let fit = Traffic::new(&model, &requests, &options, Grid { tokens: 128, keys: 128 })?.fit(12)?;
/// assert!(fit.bucket_set.buckets().len() <= 12);
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct Traffic<'a> {
    model: Model,
    requests: &'a [Request],
    options: &'a Options,
    schedule: Schedule,
    shapes: Shapes,
    /// The trace as it is, and then at other loads.
    loads: Vec<Load>,
}

impl<'a> Traffic<'a> {
    /// Schedules `requests` as [`run`](super::run) would, and runs nothing.
    ///
    /// A fitted set covers any step within the options' `max_batch_tokens`, `max_seqs` and
    /// `max_total_tokens`. Without the last, it has room for `max_seqs` requests as long as the
    /// trace's longest, or for a full cache if that is more.
    pub fn new(
        model: &Model,
        requests: &'a [Request],
        options: &'a Options,
        grid: Grid,
    ) -> Result<Self> {
        let model = options.served(model)?;
        let shapes =
            Shapes::new(&model, &Schedule::new(&model, requests, options)?, options, grid)?;
        Self::in_shapes(shapes, model, requests, options)
    }

    fn in_shapes(
        shapes: Shapes,
        model: Model,
        requests: &'a [Request],
        options: &'a Options,
    ) -> Result<Self> {
        let schedule = Schedule::new(&model, requests, options)?;
        let mut loads = vec![shapes.load(schedule.steps(), 1.0)];
        for (rate, share) in [LIGHTER, BACKLOG].into_iter().filter(|_| schedule.is_timed()) {
            loads.push(shapes.load(schedule.steps_at(rate), share));
        }
        let every = requests.len().div_ceil(LONE_REQUESTS).max(1);
        let uncached = |it: &Request| Request { block_ids: Vec::new(), ..*it };
        let some = Vec::from_iter(requests.iter().step_by(every).map(uncached));
        let one_at_a_time = Options { max_seqs: 1, ..options.clone() };
        loads.push(shapes.load(Schedule::new(&model, &some, &one_at_a_time)?.steps(), ALONE));
        Ok(Self { model, requests, options, schedule, shapes, loads })
    }

    /// The cheapest set that it can find of at most `max_buckets`, as a replay would report it.
    ///
    /// It fits each axis that the prices depend on. Keys are among those only on a dense device.
    pub fn fit(&self, max_buckets: usize) -> Result<Report> {
        self.price(Buckets::Set(self.choose(max_buckets)?))
    }

    fn choose(&self, max_buckets: usize) -> Result<BucketSet> {
        check_range("max_buckets", max_buckets, 1..=MAX_BUCKETS)?;
        let Shapes { limits, costs, .. } = self.shapes;
        let from_trace = Options { buckets: Buckets::FromTrace, ..self.options.clone() };
        let usual = buckets::choose(&self.model, &self.schedule, &from_trace)?;
        let (mut set, mut chosen) = (self.set_of(usual.buckets().to_vec())?, vec![limits]);
        for _ in 0..ROUNDS {
            let passes = self.shapes.passes(&self.loads, &set)?;
            chosen = cover::cheapest(&passes, chosen, max_buckets, &costs);
            set = self.set_of(chosen.clone())?;
        }
        Ok(set)
    }

    /// The set whose `rows` lengths of a merged row and `decodes` sizes of decode pad the trace
    /// least. That is exact, but leaves keys unfitted: for a dense device, use [`fit`](Self::fit).
    pub fn fit_ladders(&self, rows: usize, decodes: usize) -> Result<Report> {
        let Shapes { limits, grid, .. } = self.shapes;
        let rows = ending_at(limits.tokens, self.prefill_tokens(), rows, grid.tokens)?;
        let mut buckets = Vec::from_iter(rows.into_iter().map(|tokens| self.shapes.row(tokens, 0)));
        if !self.model.is_encoder() {
            let seqs = self.schedule.steps().map(|step| step.decodes.len());
            let seqs = ending_at(limits.seqs, seqs, decodes, 1)?;
            buckets.extend(seqs.into_iter().map(|seqs| self.shapes.roomy(seqs, seqs, 1)));
        }
        self.price(Buckets::Set(self.set_of(buckets)?))
    }

    /// What a replay with these buckets would count, with nothing compiled or planned.
    pub fn price(&self, buckets: Buckets) -> Result<Report> {
        let options = Options { buckets, ..self.options.clone() };
        let set = buckets::choose(&self.model, &self.schedule, &options)?;
        Report::survey(&self.schedule, set, None)
    }

    /// Fits a set to the first half of the requests. Gives its report on the second half, and then
    /// the default set's, which was sized from that half.
    pub fn held_out(&self, max_buckets: usize) -> Result<[Report; 2]> {
        let part =
            |requests| Self::in_shapes(self.shapes, self.model.clone(), requests, self.options);
        let (first, second) = self.requests.split_at(self.requests.len() / 2);
        let (set, unseen) = (part(first)?.choose(max_buckets)?, part(second)?);
        Ok([unseen.price(Buckets::Set(set))?, unseen.price(Buckets::FromTrace)?])
    }

    /// Draws the steps' prompt tokens against the set's merged rows, as an SVG document.
    pub fn svg(&self, fit: &Report) -> Result<String> {
        let (lengths, rows) = (Vec::from_iter(self.prefill_tokens()), fit.row_lengths());
        let (count, steps, percent) = (rows.len(), lengths.len(), 100.0 * fit.padding());
        let title = format!("{count} lengths pad {steps} steps of prefill by {percent:.1}%");
        let ladder = Ladder::new(rows.into_iter().chain([self.shapes.limits.tokens]))?;
        let names = ["prompt tokens in a step", "steps"];
        picture::page(&title, plot::SIZE, |area| plot::draw(area, names, ladder.values(), &lengths))
    }

    fn set_of(&self, buckets: Vec<Bucket>) -> Result<BucketSet> {
        BucketSet::builder(self.shapes.limits).costs(self.shapes.costs).buckets(buckets).build()
    }

    fn prefill_tokens(&self) -> impl Iterator<Item = usize> {
        self.loads[0].prompts.iter().map(|chunks| shape(chunks).tokens)
    }
}

/// A fitted ladder whose last value is `limit`, whether or not any size comes near it.
fn ending_at(
    limit: usize,
    sizes: impl Iterator<Item = usize>,
    count: usize,
    step: usize,
) -> Result<Vec<usize>> {
    let fitted = Ladder::fitted(sizes.chain([limit]), count, step)?;
    Ok(fitted.values().iter().map(|&value| value.min(limit)).collect())
}
