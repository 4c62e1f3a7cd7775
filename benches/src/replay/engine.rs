//! Serves steps: takes pages, refills one plan for each kind of layer, and runs the layers.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use heedful::{
    AppendPlan, Attention, Backend, Batch, Bucket, Error, Mask, PageAllocator, Plan, Result,
    Runtime,
    model::{Layer, Model},
    prefill::Layout,
};

use super::{
    Options, Report,
    layers::{Allotment, Layers},
    pass::{self, Pass},
    prefixes::{Link, Prefixes},
    schedule::{Step, shape},
};

/// About this many steps, evenly spread, are spot-checked. So is the first use of each bucket.
const CHECKED_STEPS: usize = 16;
/// A dry run plans the same decodes again once their keys have grown by one part in this many.
/// Planning reads every page table, so to do it at each token would cost an output's square.
const REPLANNED_GROWTH: usize = 64;

pub struct Engine<'a, D: Backend> {
    device: &'a D,
    kinds: Vec<KindOfLayer<'a, D>>,
    prefill: Option<Layout>,
    unchecked: Vec<Bucket>,
    is_dry: bool,
    steps_served: usize,
    /// In a dry run, the shape of the last step that was planned, if that had only decodes.
    planned_decodes: Option<Bucket>,
    rng: fastrand::Rng,
}

/// What the layers of one kind share. All of it is made before the first step.
struct KindOfLayer<'a, D: Backend> {
    mask: Mask,
    plans: HashMap<Bucket, Plan<D>>,
    /// `None` for an encoder.
    paging: Option<Paging<D>>,
    /// `None` in a dry run.
    layers: Option<Layers<'a, D>>,
}

struct Paging<D: Backend> {
    page_size: usize,
    allocator: PageAllocator,
    appends: HashMap<Bucket, AppendPlan<D>>,
}

impl<'a, D: Backend> Engine<'a, D> {
    pub fn new(
        runtime: &'a Runtime<D>,
        model: &Model,
        prefixes: &'a Prefixes,
        memory: &[Allotment],
        report: &Report,
        options: &Options,
    ) -> Result<Self> {
        let buckets = Vec::from_iter(report.buckets_used.keys().copied());
        let mut kinds = Vec::new();
        for (kind, &memory) in model.kinds().iter().zip(memory) {
            let attention = Attention::new(runtime, kind.spec)?.with_buckets(&report.bucket_set)?;
            let plan = |&bucket| Ok((bucket, attention.plan_in(bucket, &Batch::new(), kind.mask)?));
            let paging = |page_size| Paging::new(&attention, page_size, memory.pages, &buckets);
            let of_kind = |layer: &Layer| layer.kind() == *kind;
            let layers = model.layers().iter().copied().filter(of_kind).collect();
            kinds.push(KindOfLayer {
                mask: kind.mask,
                plans: buckets.iter().map(plan).collect::<Result<_>>()?,
                paging: kind.spec.page_size.map(paging).transpose()?,
                layers: (!options.dry_run)
                    .then(|| Layers::new(&attention, layers, prefixes, memory))
                    .transpose()?,
            });
        }
        let (device, rng) = (runtime.device(), fastrand::Rng::with_seed(0));
        let (prefill, is_dry) = (options.prefill, options.dry_run);
        Ok(Self {
            device,
            kinds,
            prefill,
            unchecked: buckets,
            is_dry,
            steps_served: 0,
            planned_decodes: None,
            rng,
        })
    }

    pub fn serve(&mut self, step: &Step, report: &mut Report) -> Result<()> {
        let start = Instant::now();
        self.kinds.iter_mut().try_for_each(|kind| kind.take_pages(step))?;
        let untimed = self.needs_a_plan(step).then(|| self.run(step, report)).transpose()?;
        self.kinds.iter_mut().try_for_each(|kind| kind.free_pages(step))?;
        let time = untimed.map(|untimed| start.elapsed().saturating_sub(untimed));
        report.step_times.add(time.or(report.step_times.last()).unwrap_or_default(), 1);
        self.steps_served += 1;
        Ok(())
    }

    fn needs_a_plan(&mut self, step: &Step) -> bool {
        let decodes = (self.is_dry && step.prompts.is_empty()).then(|| shape(&step.decodes));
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
    fn run(&mut self, step: &Step, report: &mut Report) -> Result<Duration> {
        let is_checked = self.steps_served.is_multiple_of(report.steps.div_ceil(CHECKED_STEPS));
        let mut untimed = Duration::ZERO;
        for pass in pass::split(step, &report.bucket_set, self.prefill)? {
            untimed += timed(|| self.fill(&pass))?;
            self.kinds.iter_mut().try_for_each(|kind| kind.run(&pass))?;
            self.device.sync()?;
            let unchecked = self.unchecked.len();
            self.unchecked.retain(|&bucket| bucket != pass.group.bucket());
            if is_checked || self.unchecked.len() < unchecked {
                untimed += timed(|| self.spot_check(&pass, report))?;
            }
        }
        Ok(untimed)
    }

    pub fn peak_pages(&self) -> Vec<usize> {
        let pagings = self.kinds.iter().filter_map(|kind| kind.paging.as_ref());
        pagings.map(|paging| paging.allocator.peak_pages()).collect()
    }

    fn fill(&mut self, pass: &Pass<'_>) -> Result<()> {
        let mut kinds = self.kinds.iter_mut().filter_map(|kind| kind.layers.as_mut());
        kinds.try_for_each(|layers| layers.fill(self.device, pass))?;
        Ok(self.device.sync()?)
    }

    fn spot_check(&mut self, pass: &Pass<'_>, report: &mut Report) -> Result<()> {
        for layers in self.kinds.iter().filter_map(|kind| kind.layers.as_ref()) {
            let comparison = layers.spot_check(self.device, pass, &mut self.rng)?;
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

impl<D: Backend> KindOfLayer<'_, D> {
    fn take_pages(&mut self, step: &Step) -> Result<()> {
        let Some(Paging { allocator, .. }) = &mut self.paging else { return Ok(()) };
        step.prefixes.evicted.iter().for_each(|&block| allocator.free(sequence_of_block(block)));
        for &Link { block, request, .. } in &step.prefixes.resumed {
            allocator.fork(sequence_of_block(block), request as u64)?;
        }
        let mut chunks = step.decodes.iter().chain(&step.prompts);
        chunks.try_for_each(|chunk| allocator.append(chunk.request as u64, chunk.tokens).map(drop))
    }

    fn run(&mut self, pass: &Pass<'_>) -> Result<()> {
        const SURVEYED: &str = "the same steps were grouped the same way to find the buckets";
        let (group, bucket) = (&pass.group, pass.group.bucket());
        let plan = self.plans.get_mut(&bucket).expect(SURVEYED);
        let append = match &mut self.paging {
            Some(Paging { page_size, allocator, appends }) => {
                let table = |index: usize| allocator.block_table(pass.listed[index].request as u64);
                let append = appends.get_mut(&bucket).expect(SURVEYED);
                append.refill(&group.slot_mapping(*page_size, table)?)?;
                plan.refill(&group.paged_batch(table))?;
                Some(&*append)
            }
            None => plan.refill(&group.batch()?).map(|()| None)?,
        };
        self.layers.as_mut().map_or(Ok(()), |layers| layers.run(plan, append, group.shape()))
    }

    fn free_pages(&mut self, step: &Step) -> Result<()> {
        let Some(Paging { allocator, .. }) = &mut self.paging else { return Ok(()) };
        for &Link { block, request, keys } in &step.prefixes.stored {
            allocator.fork(request as u64, sequence_of_block(block))?;
            allocator.truncate(sequence_of_block(block), keys)?;
        }
        for chunk in step.decodes.iter().chain(&step.prompts) {
            if chunk.is_last {
                allocator.free(chunk.request as u64);
            } else {
                allocator.free_hidden(chunk.request as u64, self.mask);
            }
        }
        Ok(())
    }
}

impl<D: Backend> Paging<D> {
    fn new(
        attention: &Attention<D>,
        page_size: usize,
        pages: usize,
        buckets: &[Bucket],
    ) -> Result<Self> {
        let append =
            |&bucket: &Bucket| Ok((bucket, attention.plan_append(&vec![-1; bucket.tokens])?));
        let appends = buckets.iter().map(append).collect::<Result<_>>()?;
        Ok(Self { page_size, allocator: PageAllocator::new(pages, page_size)?, appends })
    }
}

/// A cached block is a sequence that ends with it. It ends on a page, so none is ever copied.
fn sequence_of_block(block: usize) -> u64 {
    !(block as u64)
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}
