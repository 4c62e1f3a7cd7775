//! Any device's memory, behind one type.

use std::{
    any::{Any, type_name},
    fmt,
    ops::DerefMut,
    ptr::NonNull,
};

use heedful_hal::{DeviceError, Memory, View, ViewMut};
use heedful_kernels::Wraps;

/// The memory of an [`AnyDevice`](super::AnyDevice), ours or the caller's.
///
/// A call that is given memory of another kind than its device's, such as the host's on a GPU, is
/// refused.
pub struct AnyMemory {
    place: Place,
    len: usize,
}

enum Place {
    /// The CPU's usual case, which needs no allocation.
    Host(NonNull<[u8]>),
    /// An [`Owner`] of some type of memory.
    Owned(Box<dyn Any + Send + Sync>),
}

type Owner<M> = Box<dyn DerefMut<Target = M> + Send + Sync>;

// SAFETY: a `Place::Host` stands for a `&mut [u8]`, which may be sent.
unsafe impl Send for Place {}
// SAFETY: as above, and it is written only through `&mut self`.
unsafe impl Sync for Place {}

impl AnyMemory {
    /// Wraps whatever owns a device's memory: one of its buffers, a `Vec<u8>` for the CPU, or a
    /// `Box` of a `CudaMemory` that borrows the caller's.
    pub fn new<M: Memory + ?Sized>(
        owner: impl DerefMut<Target = M> + Send + Sync + 'static,
    ) -> Self {
        let len = owner.byte_len();
        let owner: Owner<M> = Box::new(owner);
        Self { place: Place::Owned(Box::new(owner)), len }
    }

    /// Borrows host memory, for the CPU.
    ///
    /// # Safety
    ///
    /// While a [`View`] of the result is in use, `bytes` must be fit to be a `&[u8]`, and while a
    /// [`ViewMut`] is, a `&mut [u8]`. So read-only memory will do for an input. Tensors that
    /// interleave may each borrow their whole span, if their [footprints](crate::Footprint) are apart.
    pub unsafe fn from_host(bytes: NonNull<[u8]>) -> Self {
        Self { place: Place::Host(bytes), len: bytes.len() }
    }

    fn get<M: Memory + ?Sized>(&self) -> Option<&M> {
        match &self.place {
            // SAFETY: the promise of `from_host`'s caller, since only a `View` leads here.
            Place::Host(bytes) => Some(unsafe { same_type::<M>(*bytes)?.as_ref() }),
            Place::Owned(owner) => Some(owner.downcast_ref::<Owner<M>>()?),
        }
    }

    fn get_mut<M: Memory + ?Sized>(&mut self) -> Option<&mut M> {
        match &mut self.place {
            // SAFETY: the promise of `from_host`'s caller, since only a `ViewMut` leads here.
            Place::Host(bytes) => Some(unsafe { same_type::<M>(*bytes)?.as_mut() }),
            Place::Owned(owner) => Some(owner.downcast_mut::<Owner<M>>()?),
        }
    }
}

/// The same pointer, if `M` is `[u8]`.
fn same_type<M: Memory + ?Sized>(bytes: NonNull<[u8]>) -> Option<NonNull<M>> {
    (&bytes as &dyn Any).downcast_ref().copied()
}

fn foreign<M: ?Sized>() -> DeviceError {
    let wanted = type_name::<M>();
    DeviceError::Invalid(format!("a tensor is in another device's memory, but must be in {wanted}"))
}

impl Memory for AnyMemory {
    fn byte_len(&self) -> usize {
        self.len
    }

    fn on_host(&self) -> Option<&[u8]> {
        self.get()
    }
}

impl<M: Memory + ?Sized> Wraps<M> for AnyMemory {
    fn inner_view(view: View<'_, Self>) -> Result<View<'_, M>, DeviceError> {
        View::new(view.memory().get().ok_or_else(foreign::<M>)?).slice(view.byte_range())
    }

    fn inner_view_mut(view: ViewMut<'_, Self>) -> Result<ViewMut<'_, M>, DeviceError> {
        let (memory, bytes) = view.into_parts();
        ViewMut::new(memory.get_mut().ok_or_else(foreign::<M>)?).slice(bytes)
    }
}

impl fmt::Debug for AnyMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AnyMemory({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cpu, Device, dynamic::AnyDevice};

    struct Elsewhere;

    impl Memory for Elsewhere {
        fn byte_len(&self) -> usize {
            2
        }
    }

    fn cpu() -> AnyDevice {
        AnyDevice::new(Cpu::builder().threads(1).build().unwrap())
    }

    #[test]
    fn a_view_of_borrowed_memory_keeps_its_place() {
        let mut bytes = [0u8; 4];
        // SAFETY: nothing else uses `bytes` until the last use of `memory`.
        let mut memory = unsafe { AnyMemory::from_host(NonNull::from(&mut bytes[..])) };
        cpu().write(ViewMut::new(&mut memory).slice(1..3).unwrap(), &[7, 8]).unwrap();
        let mut read = [0; 2];
        cpu().read(View::new(&memory).slice(2..4).unwrap(), &mut read).unwrap();
        assert_eq!((bytes, read), ([0, 7, 8, 0], [8, 0]));
    }

    #[test]
    fn another_devices_memory_is_refused() {
        let mut memory = AnyMemory::new(Box::new(Elsewhere));
        let refused = Err(foreign::<[u8]>());
        assert_eq!(cpu().read(View::new(&memory), &mut [0; 2]), refused);
        assert_eq!(cpu().write(ViewMut::new(&mut memory), &[0; 2]), refused);
    }
}
