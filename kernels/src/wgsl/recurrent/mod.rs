//! The delta rule and its convolution.
//!
//! A step is one launch, on the caller's tensors where they lie. One that no set of bindings holds,
//! or that a watchdog would end, goes in runs of sequences. A sequence that cannot be served so even
//! alone takes a [`detour`] through scratch memory. Each way gives the same bits.

mod detour;
mod launch;
mod specs;

use heedful_hal::{
    DeviceError, Handover,
    wgpu::{WgpuMemory, WgslSource},
};

use super::{
    input::runs_that_fit,
    launch::{Kernel, WgslDevice},
    program::{stage_key, unstage_key},
    scratch::Scratch,
    source::generate,
};
use crate::{
    Bucket, CheckedStateBatch, Compiled, ConvSpec, DeltaSpec, KernelKey, OperatorKernels,
    OperatorPlan, Operators, Role,
    linear::items::{fill_table, tiles},
};
use detour::Detour;
use launch::Launcher;
use specs::Recurrent;

/// Each program's place among the keys, which is also its variant.
const MAIN: usize = 0;
const STAGE: usize = 1;
const UNSTAGE: usize = 2;

pub fn operators<D: WgslDevice>() -> Operators<D> {
    Operators::new().with::<DeltaSpec>(OnWgpu).with::<ConvSpec>(OnWgpu)
}

/// The same programs serve every bucket.
struct OnWgpu;

impl<D: WgslDevice, O: Recurrent> OperatorKernels<D, O> for OnWgpu {
    fn keys(&self, device: &D, spec: &O, _: &Bucket) -> Result<Vec<KernelKey<O>>, DeviceError> {
        super::tiling::check_device(device.limits())?;
        let key = |role, variant| KernelKey::new(role, *spec).with_variant(variant as u32);
        Ok(vec![key(Role::Prefill, MAIN), key(Role::Reduce, STAGE), key(Role::Reduce, UNSTAGE)])
    }

    fn source(&self, device: &D, key: &KernelKey<O>) -> Result<WgslSource, DeviceError> {
        match key.variant as usize {
            STAGE => generate(&stage_key(), device.limits()),
            UNSTAGE => generate(&unstage_key(), device.limits()),
            _ => Ok(key.spec.source(device.limits())),
        }
    }

    fn new_plan(
        &self,
        _: &D,
        &spec: &O,
        _: &Bucket,
        programs: Vec<Compiled<D, O>>,
    ) -> Result<Box<dyn OperatorPlan<D, O>>, DeviceError> {
        let (table, staging, detour) = Default::default();
        Ok(Box::new(Plan { spec, programs, table, staging, detour }))
    }
}

struct Plan<D: WgslDevice, O> {
    spec: O,
    programs: Vec<Compiled<D, O>>,
    table: Scratch<D>,
    staging: Vec<u8>,
    detour: Detour<D>,
}

impl<D: WgslDevice, O: Recurrent> Plan<D, O> {
    /// # Safety
    ///
    /// As for [`OperatorPlan::run`].
    unsafe fn queue(
        &mut self,
        device: &D,
        args: O::Args<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        let [kernel, stage, unstage] =
            [MAIN, STAGE, UNSTAGE].map(|index| Kernel::new(device, &self.programs[index]));
        let (mut tensors, extent) = (self.spec.tensors(args), self.spec.extent());
        let launcher = Launcher { kernel, table: self.table.view(), extent, scale: tensors.scale };
        let (sequences, mut first_item) = (&tensors.batch.sequences, 0);
        let fits = |run| tensors.in_place(&sequences[run], &extent, device.limits()).is_some();
        for run in Vec::from_iter(runs_that_fit(0..sequences.len(), fits)) {
            let run = &sequences[run];
            let items: usize =
                run.iter().map(|each| tiles(each.tokens as usize, extent.tile)).sum();
            match tensors.in_place(run, &extent, device.limits()) {
                // SAFETY: these are the run's items, and the caller vouches for its batch.
                Some(placed) => unsafe {
                    launcher.run_in_place(first_item..first_item + items, placed, &mut tensors)
                },
                // SAFETY: as above. A run that does not fit has one sequence.
                None => unsafe {
                    self.detour.run(&launcher, [&stage, &unstage], run[0], &mut tensors)
                },
            }?;
            first_item += items;
        }
        Ok(())
    }
}

impl<D: WgslDevice, O: Recurrent> OperatorPlan<D, O> for Plan<D, O> {
    fn lower(&mut self, device: &D, batch: &CheckedStateBatch) -> Result<(), DeviceError> {
        fill_table(&mut self.staging, batch, self.spec.extent().tile)?;
        self.table.reserve(device, self.staging.len(), "the sequences and saves of one step")?;
        device.write(self.table.view_mut().slice(0..self.staging.len())?, &self.staging)
    }

    fn bytes(&self) -> usize {
        self.table.bytes() + self.detour.bytes()
    }

    unsafe fn run(&mut self, device: &D, args: O::Args<'_, WgpuMemory>) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        let queued = unsafe { self.queue(device, args) };
        queued.and(Kernel::new(device, &self.programs[MAIN]).hand_over(Handover::Now))
    }
}
