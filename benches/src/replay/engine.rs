//! Serves steps through a [`ModelCache`], and checks some of their outputs.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use heedful::{
    Attention, Backend, Batch, Bucket, Error, ModelCache, Plan, Result, Runtime,
    model::{Kind, Layer, Model},
    prefill::Layout,
};

use super::{
    Options, Report,
    layers::{Layers, Target},
    linear::OperatorLayers,
    memory::Memory,
    pass::{self, Pass},
    prefixes::{Link, Prefixes},
    schedule::{Scheduled, shape},
    slots::Slots,
};
use crate::{linear, time};

/// About this many steps, evenly spread, are spot-checked. So is the first use of each bucket.
const CHECKED_STEPS: usize = 16;
/// A dry run plans the same decodes again once their keys have grown by one part in this many.
/// Planning reads every page table, so to do it at each token would cost an output's square.
const REPLANNED_GROWTH: usize = 64;

pub struct Engine<'a, D: Backend> {
    device: &'a D,
    /// `None` for an encoder, which has only a plan for each bucket and kind of layer.
    cache: Option<ModelCache<D>>,
    encoder_plans: HashMap<Bucket, Vec<Plan<D>>>,
    /// The layers of each kind. A dry run has none.
    kinds: Vec<Layers<'a, D>>,
    /// A hybrid's convolution and delta rule.
    linear: Vec<OperatorLayers<'a, D>>,
    slots: Slots<'a>,
    prefill: Option<Layout>,
    unchecked: BTreeSet<Bucket>,
    steps_served: usize,
    /// In a dry run, the shape of the last step that was planned, if that had only decodes.
    planned_decodes: Option<Bucket>,
    rng: fastrand::Rng,
}

impl<'a, D: Backend> Engine<'a, D> {
    pub fn new(
        runtime: &'a Runtime<D>,
        model: &Model,
        prefixes: &'a Prefixes,
        memory: &Memory,
        report: &Report,
        options: &Options,
    ) -> Result<Self> {
        let (device, buckets) =
            (runtime.device(), BTreeSet::from_iter(report.buckets_used.keys().copied()));
        let (mut kinds, mut cached, mut encoder_plans) =
            (Vec::new(), Vec::new(), HashMap::<_, Vec<_>>::new());
        for (kind, &memory) in model.kinds().iter().zip(&memory.kinds) {
            let layers =
                Vec::from_iter(model.layers().iter().copied().filter(|it| it.kind() == *kind));
            let first_cache = cached.len();
            cached.extend(std::iter::repeat_n(with_own_cache(layers[0]), memory.sets.max(1)));
            if !options.dry_run {
                kinds.push(Layers::new(device, layers, first_cache, prefixes, memory)?);
            }
            for &bucket in buckets.iter().filter(|_| model.is_encoder()) {
                let attention =
                    Attention::new(runtime, kind.spec)?.with_buckets(&report.bucket_set)?;
                let plan = attention.plan_in(bucket, &Batch::new(), kind.mask)?;
                encoder_plans.entry(bucket).or_default().push(plan);
            }
        }
        let pages = |kind: &Kind| {
            model.kinds().iter().position(|it| it == kind).map_or(0, |i| memory.kinds[i].pages)
        };
        let cache = ModelCache::builder(runtime, &cached).pages_for(pages);
        let cache = cache.buckets(&report.bucket_set).dry_run(options.dry_run);
        let count = model.linear().map_or(0, |layers| layers.indices.len());
        let operator = |spec| OperatorLayers::new(runtime, spec, count, prefixes, memory.linear);
        let linear = model.linear().into_iter().flat_map(linear::specs).map(operator);
        Ok(Self {
            device,
            cache: (!model.is_encoder()).then(|| cache.build()).transpose()?,
            encoder_plans,
            kinds,
            linear: linear.collect::<Result<_>>()?,
            slots: Slots::new(prefixes),
            prefill: options.prefill,
            unchecked: buckets,
            steps_served: 0,
            planned_decodes: None,
            rng: fastrand::Rng::with_seed(0),
        })
    }

    pub fn serve(&mut self, step: &Scheduled, report: &mut Report) -> Result<()> {
        let start = Instant::now();
        self.cache.iter_mut().try_for_each(|cache| resume_prefixes(cache, step))?;
        self.slots.evict(&step.prefixes);
        let untimed = self.needs_a_plan(step).then(|| self.run(step, report)).transpose()?;
        if let Some(cache) = &mut self.cache {
            if untimed.is_none() {
                cache.advance(&Vec::from_iter(
                    step.decodes.iter().map(|it| (it.request as u64, 1)),
                ))?;
            }
            keep_prefixes_and_free(cache, step)?;
        }
        self.slots.finish(step);
        let taken = untimed.map(|untimed| start.elapsed().saturating_sub(untimed));
        report.step_times.add(taken.or(report.step_times.last()).unwrap_or_default(), 1);
        self.steps_served += 1;
        Ok(())
    }

    fn needs_a_plan(&mut self, step: &Scheduled) -> bool {
        let decodes =
            (self.kinds.is_empty() && step.prompts.is_empty()).then(|| shape(&step.decodes));
        let is_alike = |(new, old): (Bucket, Bucket)| {
            new.seqs == old.seqs && new.keys.abs_diff(old.keys) <= old.keys / REPLANNED_GROWTH
        };
        let is_new = !decodes.zip(self.planned_decodes).is_some_and(is_alike);
        if is_new {
            self.planned_decodes = decodes;
        }
        is_new
    }

    /// Runs the step's passes, and gives the time that went on making and checking tensors.
    fn run(&mut self, step: &Scheduled, report: &mut Report) -> Result<Duration> {
        let is_dry = self.kinds.is_empty();
        let is_checked = self.steps_served.is_multiple_of(report.steps.div_ceil(CHECKED_STEPS));
        let mut untimed = Duration::ZERO;
        for pass in pass::split(step, &report.bucket_set, self.prefill)? {
            untimed += time(|| self.fill(&pass))?;
            self.attend(&pass)?;
            self.recur(&pass, step)?;
            self.device.sync()?;
            let is_first_use = self.unchecked.remove(&pass.group.bucket());
            if !is_dry && (is_checked || is_first_use) {
                untimed += time(|| self.spot_check(&pass, report))?;
            }
        }
        Ok(untimed)
    }

    fn attend(&mut self, pass: &Pass<'_>) -> Result<()> {
        if let Some(cache) = &mut self.cache {
            let mut step =
                cache.step_in(&pass.group, |prompt| pass.listed[prompt].request as u64)?;
            self.kinds.iter_mut().try_for_each(|kind| kind.run(Target::Cache(&mut step), pass))?;
            return step.finish();
        }
        let plans = self.encoder_plans.get_mut(&pass.group.bucket());
        let plans = plans.expect("the same steps were grouped the same way to find the buckets");
        let batch = pass.group.batch()?;
        plans.iter_mut().try_for_each(|plan| plan.refill(&batch))?;
        self.kinds
            .iter_mut()
            .zip(plans)
            .try_for_each(|(kind, plan)| kind.run(Target::Plain(plan), pass))
    }

    fn recur(&mut self, pass: &Pass<'_>, step: &Scheduled) -> Result<()> {
        if self.linear.is_empty() {
            return Ok(());
        }
        let (batch, group) = (self.slots.batch(pass, &step.prefixes), &pass.group);
        self.linear
            .iter_mut()
            .try_for_each(|layers| layers.run(&batch, group.bucket(), group.shape()))
    }

    /// The most pages that each kind of layer had in use, and the most slots of states.
    pub fn peaks(&self) -> (Vec<usize>, usize) {
        (self.cache.as_ref().map(ModelCache::peak_pages).unwrap_or_default(), self.slots.peak())
    }

    fn fill(&mut self, pass: &Pass<'_>) -> Result<()> {
        self.kinds.iter_mut().try_for_each(|layers| layers.fill(self.device, pass))?;
        self.linear.iter_mut().try_for_each(|layers| layers.fill(pass))?;
        Ok(self.device.sync()?)
    }

    fn spot_check(&mut self, pass: &Pass<'_>, report: &mut Report) -> Result<()> {
        let (kinds, rng) = (self.kinds.iter(), &mut self.rng);
        let mut comparisons = Vec::from_iter(kinds.map(|it| it.spot_check(self.device, pass, rng)));
        comparisons.extend(self.linear.iter().map(|layers| layers.spot_check(pass, rng)));
        for comparison in comparisons {
            let comparison = comparison?;
            if !comparison.passed() {
                let (step, bucket) = (self.steps_served, pass.group.bucket());
                return Err(Error::SelfCheck(format!(
                    "an output of step {step}, in bucket {bucket}, is wrong: {comparison}"
                )));
            }
            report.spot_checks += 1;
            report.worst_share_of_tolerance =
                report.worst_share_of_tolerance.max(comparison.share_of_tolerance);
        }
        Ok(())
    }
}

/// A replay gives every set of tensors a cache, and runs no compressed entries.
fn with_own_cache(mut layer: Layer) -> Layer {
    (layer.shares_cache, layer.compressed) = (false, None);
    layer
}

fn resume_prefixes<D: Backend>(cache: &mut ModelCache<D>, step: &Scheduled) -> Result<()> {
    step.prefixes.evicted.iter().for_each(|&block| cache.free(sequence_of_block(block)));
    let resume = |link: &Link| cache.fork(sequence_of_block(link.block), link.request as u64);
    step.prefixes.resumed.iter().try_for_each(resume)
}

fn keep_prefixes_and_free<D: Backend>(cache: &mut ModelCache<D>, step: &Scheduled) -> Result<()> {
    for &Link { block, request, keys } in &step.prefixes.stored {
        cache.fork(request as u64, sequence_of_block(block))?;
        cache.truncate(sequence_of_block(block), keys)?;
    }
    for chunk in step.decodes.iter().chain(&step.prompts) {
        match chunk.is_last {
            true => cache.free(chunk.request as u64),
            false => cache.free_hidden(chunk.request as u64),
        }
    }
    Ok(())
}

/// A cached block is a sequence that ends with it. It ends on a page, so none is ever copied.
fn sequence_of_block(block: usize) -> u64 {
    !(block as u64)
}
