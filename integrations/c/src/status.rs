//! Statuses and messages, and the guard that keeps panics on this side of the boundary.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{self, AssertUnwindSafe},
};

use heedful::{Error, Result, hal::DeviceError};

/// How a call ended. Later releases may add values.
pub type heedful_status = i32;

/// It worked.
pub const HEEDFUL_OK: heedful_status = 0;
/// A bad pointer, shape, index, option or file.
pub const HEEDFUL_INVALID: heedful_status = 1;
/// The request is valid, but this device cannot honour it.
pub const HEEDFUL_UNSUPPORTED: heedful_status = 2;
/// The device or its driver is absent, or the library was built without it.
pub const HEEDFUL_NO_DEVICE: heedful_status = 3;
/// The host or the device could not allocate memory.
pub const HEEDFUL_OUT_OF_MEMORY: heedful_status = 4;
/// The device or its compiler failed, or it got its self-check wrong.
pub const HEEDFUL_DEVICE_FAILED: heedful_status = 5;
/// A bug in Heedful. Outputs may be partly written; destroy the handles that the call was given.
pub const HEEDFUL_INTERNAL_ERROR: heedful_status = 6;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, in UTF-8, or "" if none has.
///
/// The text lasts until another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn heedful_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> heedful_status {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return HEEDFUL_OK,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default();
            (HEEDFUL_INTERNAL_ERROR, format!("a bug in Heedful: {text}"))
        }
    };
    // C's destructors may call in after this thread's own storage has gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Drops a handle. There is no status to give, but a panic must still not unwind into C.
pub(crate) fn destroy<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn status_of(error: &Error) -> heedful_status {
    match error {
        Error::Invalid(_) | Error::File { .. } => HEEDFUL_INVALID,
        Error::Unsupported(_) => HEEDFUL_UNSUPPORTED,
        Error::Device(DeviceError::Missing(_)) => HEEDFUL_NO_DEVICE,
        Error::Device(DeviceError::OutOfMemory { .. }) => HEEDFUL_OUT_OF_MEMORY,
        _ => HEEDFUL_DEVICE_FAILED,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("index {} of {}", 3, 2)), HEEDFUL_INTERNAL_ERROR);
        LAST_ERROR.with_borrow(|text| assert_eq!(&**text, c"a bug in Heedful: index 3 of 2"));
    }
}
