//! Reading what C's pointers name: handles, arrays, text, and structs that may have grown.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    ptr, slice,
};

use heedful::{Error, Result, ensure};

use crate::status::{guard, heedful_status};

/// No struct will reach this size, so a larger one was never set.
const MAX_STRUCT_SIZE: usize = 4096;

/// What a pointer that must not be null names.
pub(crate) fn given<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::Invalid(format!("{name} is NULL")))
}

/// The body of a function that makes a handle, which is left null if `make` fails.
pub(crate) fn create<T>(
    name: &str,
    place: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> heedful_status {
    guard(|| {
        let place = given(name, place)?.write(ptr::null_mut());
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

fn check_array<T>(name: &str, first: *const T, count: usize) -> Result<()> {
    ensure!(!first.is_null(), "{name} is NULL, but has a length of {count}");
    ensure!(first.is_aligned(), "{name} must be aligned to {} bytes", align_of::<T>());
    let most = isize::MAX as usize / size_of::<T>();
    ensure!(count <= most, "{name} has a length of {count}, which is too large to address");
    Ok(())
}

/// # Safety
///
/// `first` is null, or points to `count` elements that do not change for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(name, first, count)?;
    // SAFETY: the caller's promise, and the checks above.
    Ok(unsafe { slice::from_raw_parts(first, count) })
}

/// Zeroes `count` bytes, which C may have left uninitialised, and borrows them.
///
/// # Safety
///
/// `first` is null, or points to `count` bytes that nothing else uses for `'a`.
pub(crate) unsafe fn zeroed_bytes<'a>(
    name: &str,
    first: *mut u8,
    count: usize,
) -> Result<&'a mut [u8]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(name, first, count)?;
    // SAFETY: the caller's promise, and the checks above.
    unsafe {
        first.write_bytes(0, count);
        Ok(slice::from_raw_parts_mut(first, count))
    }
}

/// # Safety
///
/// `first` is null, or points to a C string that does not change for `'a`.
pub(crate) unsafe fn text<'a>(name: &str, first: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!first.is_null()).then(|| unsafe { CStr::from_ptr(first) }.to_str());
    text.transpose().map_err(|_| Error::Invalid(format!("{name} is not UTF-8")))
}

/// A struct that C may know as an earlier or a later release had it.
///
/// # Safety
///
/// It is `repr(C)`, starts with its size as a `usize`, and is valid when all zero.
pub(crate) unsafe trait Growable: Copy {
    /// Its size in the release that brought it. Write that number here when it first grows, and
    /// start the new fields after it: what was padding may hold anything.
    const FIRST_SIZE: usize = size_of::<Self>();

    /// A copy, or `None` for null. Fields that the caller lacks are zero. Fields that we lack must
    /// be, or an option would be dropped.
    ///
    /// # Safety
    ///
    /// `pointer` is null, or points to as many bytes as its first field says.
    unsafe fn read_optional(name: &str, pointer: *const Self) -> Result<Option<Self>> {
        if pointer.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let size = unsafe { pointer.cast::<usize>().read_unaligned() };
        let known = size.min(size_of::<Self>());
        ensure!(
            (Self::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size),
            "{name}->struct_size is {size}, but must be the struct's size, {}",
            size_of::<Self>()
        );
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: both ranges lie within the `size` bytes, and zero suits the fields left over.
        let (copy, unknown) = unsafe {
            pointer.cast::<u8>().copy_to_nonoverlapping(copy.as_mut_ptr().cast(), known);
            (
                copy.assume_init(),
                slice::from_raw_parts(pointer.cast::<u8>().add(known), size - known),
            )
        };
        if let Some(at) = unknown.iter().position(|&byte| byte != 0) {
            return Err(Error::Unsupported(format!(
                "{name} sets a field at byte {}, but Heedful {} knows only the first {known}",
                known + at,
                env!("CARGO_PKG_VERSION")
            )));
        }
        Ok(Some(copy))
    }

    /// Like [`read_optional`](Self::read_optional), but refuses null.
    ///
    /// # Safety
    ///
    /// As there.
    unsafe fn read(name: &str, pointer: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        given(name, unsafe { Self::read_optional(name, pointer) }?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Grown([usize; 3]);

    // SAFETY: it is three plain numbers.
    unsafe impl Growable for Grown {
        const FIRST_SIZE: usize = size_of::<[usize; 2]>();
    }

    #[test]
    fn fields_that_an_older_caller_lacks_are_zero() {
        let older = [Grown::FIRST_SIZE, 7, 9];
        // SAFETY: `older` has more bytes than it says.
        let read = unsafe { Grown::read("older", older.as_ptr().cast()) };
        assert_eq!(read, Ok(Grown([Grown::FIRST_SIZE, 7, 0])));
    }
}
