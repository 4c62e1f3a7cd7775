//! What an operator other than attention is, and how a device offers one.
//!
//! Such an operator shares attention's devices, program cache, buckets and warm-up. It brings its
//! own spec, batch and arguments, so no device that lacks it need know of it.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    fmt::Debug,
    marker::PhantomData,
    sync::Arc,
};

use heedful_hal::{Device, DeviceError, Memory};

use crate::{Bucket, Compiled, KernelKey, Wraps};

/// An operator, which is known by the type of its spec.
pub trait Operator: Copy + Debug + Send + Sync + 'static {
    /// The name in messages and case files.
    const NAME: &'static str;

    /// One step's sequences, after they have been checked.
    type Batch;

    /// One layer's memory and numbers, after they have been checked.
    type Args<'a, M: Memory + ?Sized>;

    /// The same arguments, in the memory that `W` stands for.
    fn inner_args<'a, W: Wraps<M> + ?Sized, M: Memory + ?Sized>(
        args: Self::Args<'a, W>,
    ) -> Result<Self::Args<'a, M>, DeviceError>;
}

/// One device's kernels for one operator. The methods are those of [`Kernels`](crate::Kernels).
pub trait OperatorKernels<D: Device, O: Operator>: Send + Sync + 'static {
    /// The programs that `spec` needs in `bucket`, or why it is
    /// [`Unsupported`](DeviceError::Unsupported). A plan gets them in this order.
    fn keys(&self, device: &D, spec: &O, bucket: &Bucket)
    -> Result<Vec<KernelKey<O>>, DeviceError>;

    /// The source of a program that [`keys`](Self::keys) named.
    fn source(&self, device: &D, key: &KernelKey<O>) -> Result<D::Source, DeviceError>;

    /// An empty plan that can take any batch which `bucket` covers.
    fn new_plan(
        &self,
        device: &D,
        spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<D, O>>,
    ) -> Result<Box<dyn OperatorPlan<D, O>>, DeviceError>;
}

/// A step in the form that a device's kernels read, with its scratch memory.
pub trait OperatorPlan<D: Device, O: Operator>: Send {
    /// Takes a batch that the plan's bucket covers, in place of the one before.
    ///
    /// On a device that can capture launches, addresses must stay as they are.
    fn lower(&mut self, device: &D, batch: &O::Batch) -> Result<(), DeviceError>;

    /// The memory that the plan holds, in bytes.
    fn bytes(&self) -> usize;

    /// Queues one layer, without compiling, allocating or waiting.
    ///
    /// # Safety
    ///
    /// The last call to [`lower`](Self::lower) succeeded. Its batch and `args` are as their types
    /// describe for the plan's spec, and `args` holds all that the batch names.
    unsafe fn run(&mut self, device: &D, args: O::Args<'_, D::Memory>) -> Result<(), DeviceError>;
}

/// The operators that a device has besides attention. Any other is refused by name.
#[must_use]
pub struct Operators<D> {
    /// An `Arc<dyn OperatorKernels<D, O>>` under the id of each `O`.
    kernels: HashMap<TypeId, Arc<dyn Any + Send + Sync>>,
    device: PhantomData<fn(&D)>,
}

impl<D: Device> Operators<D> {
    /// None.
    pub fn new() -> Self {
        Self { kernels: HashMap::new(), device: PhantomData }
    }

    /// Adds an operator, or replaces its kernels.
    pub fn with<O: Operator>(mut self, kernels: impl OperatorKernels<D, O>) -> Self {
        let kernels: Arc<dyn OperatorKernels<D, O>> = Arc::new(kernels);
        self.kernels.insert(TypeId::of::<O>(), Arc::new(kernels));
        self
    }

    /// An operator's kernels, if the device has it.
    pub fn get<O: Operator>(&self) -> Option<&Arc<dyn OperatorKernels<D, O>>> {
        self.kernels.get(&TypeId::of::<O>())?.downcast_ref()
    }

    /// An operator's kernels, or a refusal that names it and `device`, whose operators these are.
    pub fn require<O: Operator>(
        &self,
        device: &D,
    ) -> Result<&dyn OperatorKernels<D, O>, DeviceError> {
        self.get().map(Arc::as_ref).ok_or_else(|| {
            let (operator, device) = (O::NAME, &device.info().name);
            DeviceError::Unsupported(format!(
                "the operator is {operator}, which {device} does not support"
            ))
        })
    }
}

impl<D> Clone for Operators<D> {
    fn clone(&self) -> Self {
        Self { kernels: self.kernels.clone(), device: PhantomData }
    }
}

impl<D: Device> Default for Operators<D> {
    fn default() -> Self {
        Self::new()
    }
}
