//! The trait that joins attention to a device.

use heedful_hal::{Device, DeviceError};

use crate::{
    AppendArgs, AttendArgs, Bucket, CheckedBatch, Compiled, Feature, KernelKey, Mask, MergeArgs,
    Operators, Role, Spec, Tile, Tiles,
};

/// A device that can run attention. It is implemented for each device whose source type has
/// [`Kernels`]; generic code asks for `D: Backend`.
pub trait Backend: Device<Source: Kernels<Self>> {}

impl<D: Device<Source: Kernels<D>>> Backend for D {}

/// Something that a user asks for, which a back end serves with one or more programs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Attention itself.
    Attend,
    /// Writing new keys to a paged cache. Of the bucket, only `tokens` is set.
    AppendKeys,
    /// Writing new values to a paged cache. Of the bucket, only `tokens` is set.
    AppendValues,
    /// Merging partial results. Of the bucket, only `tokens` is set.
    Merge,
}

/// The two regimes in which a device may support different masks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Phase {
    /// A sequence with several new tokens.
    Prefill,
    /// A sequence with one new token.
    Decode,
}

/// Attention kernels in one source language, implemented on [`Device::Source`].
///
/// A port implements this on a source type of its own, and owns its work lists and binding order.
///
/// Which kernel serves a sequence, and where its keys are split, must depend on that sequence,
/// the spec and the tiles alone. That is what makes a sequence's bits the same in any batch.
pub trait Kernels<D: Device<Source = Self>>: Sized + 'static {
    /// A step in the form that these kernels read, with its scratch memory.
    type Plan: Send;

    /// The features that these kernels understand. A spec with any other is refused by name before
    /// it reaches them, so a port cannot drop an option that was added after it was written.
    ///
    /// The default, [`Feature::BASELINE`], never grows. [`keys`](Self::keys) may still refuse a
    /// spec whose features are all listed.
    fn features(_device: &D) -> Vec<Feature> {
        Feature::BASELINE.to_vec()
    }

    /// The operators that the device has besides attention. The default is none, and the others
    /// are refused by name.
    fn operators(_device: &D) -> Operators<D> {
        Operators::new()
    }

    /// The programs that `operation` needs in `bucket`, or why it is
    /// [`Unsupported`](DeviceError::Unsupported). The calls below get them in this order.
    fn keys(
        device: &D,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>, DeviceError>;

    /// The source of a program that [`keys`](Self::keys) named.
    fn source(device: &D, key: &KernelKey) -> Result<Self, DeviceError>;

    /// Says why the device cannot apply `mask` to layers of `spec` in `phase`, if it cannot.
    ///
    /// A window or chunk that hides nothing in a batch is removed before the batch is lowered.
    fn check_mask(
        _device: &D,
        _spec: &Spec,
        _mask: &Mask,
        _phase: Phase,
    ) -> Result<(), DeviceError> {
        Ok(())
    }

    /// The tiles worth timing for [`Role::Prefill`] or [`Role::Decode`], the default first.
    ///
    /// Put the plainest kernel's last. A device that fails its self-check tries again with that one.
    fn tile_candidates(_device: &D, _spec: &Spec, _role: Role) -> Vec<Tile> {
        Vec::new()
    }

    /// An empty plan that can take any batch which `bucket` covers.
    fn new_plan(
        device: &D,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<D>>,
    ) -> Result<Self::Plan, DeviceError>;

    /// Fills `plan` with a batch that its bucket covers, replacing the one before.
    ///
    /// On a device that can capture launches, addresses must stay as they are.
    fn lower(device: &D, plan: &mut Self::Plan, batch: &CheckedBatch) -> Result<(), DeviceError>;

    /// The memory that `plan` holds, in bytes.
    fn plan_bytes(plan: &Self::Plan) -> usize;

    /// Queues attention for one layer, without compiling, allocating or waiting.
    ///
    /// # Safety
    ///
    /// The last call to [`lower`](Self::lower) succeeded on a batch that is as [`CheckedBatch`]
    /// describes. `args` is as [`AttendArgs`] describes for the plan's spec, and holds every token
    /// and page that the batch names.
    unsafe fn attend(
        device: &D,
        plan: &mut Self::Plan,
        args: AttendArgs<'_, D::Memory>,
    ) -> Result<(), DeviceError>;

    /// Queues a write of new keys or new values, whichever the programs are for.
    ///
    /// # Safety
    ///
    /// `args` is as [`AppendArgs`] describes for the programs' spec and bucket, and the cache
    /// holds every slot.
    unsafe fn append(
        device: &D,
        programs: &[Compiled<D>],
        args: AppendArgs<'_, D::Memory>,
    ) -> Result<(), DeviceError>;

    /// Queues a merge of partial results.
    ///
    /// # Safety
    ///
    /// `args` is as [`MergeArgs`] describes for the programs' spec and bucket.
    unsafe fn merge(
        device: &D,
        programs: &[Compiled<D>],
        args: MergeArgs<'_, D::Memory>,
    ) -> Result<(), DeviceError>;
}
