//! What the dynamic loader knows of this process.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr::NonNull,
    slice,
};

use heedful::{Error, Result};

/// A shared library, which is kept loaded from now on.
#[derive(Clone, Copy)]
pub struct Library {
    handle: *mut c_void,
    pub path: &'static CStr,
}

// SAFETY: any thread may use a handle, and this one is never closed.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The libraries in which the loader would have looked, without us.
    pub const REST: Self = Self { handle: libc::RTLD_NEXT, path: c"this program" };

    /// The library whose code lies at `address`, even if it was opened with `RTLD_LOCAL`. For the
    /// program itself, it is the [rest](Self::REST).
    pub fn at(address: usize) -> Self {
        // SAFETY: zeros are a valid `Dl_info`. Its name lives as long as the library, which `dlopen`
        // pins, and with `RTLD_NOLOAD` no code is loaded or run.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(address as _, &mut info) == 0 || *info.dli_fname == 0 {
                return Self::REST;
            }
            match libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD) {
                handle if handle.is_null() => Self::REST,
                handle => Self { handle, path: CStr::from_ptr(info.dli_fname) },
            }
        }
    }

    /// Looks only in the library and those that it needs, so another ggml never answers for it.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is valid.
        NonNull::new(unsafe { libc::dlsym(self.handle, name.as_ptr()) })
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        let address =
            self.symbol(name).ok_or_else(|| Error::Invalid(format!("it has no {name:?}")))?;
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

type Visit<'a> = &'a mut dyn FnMut(&str, &[&[u8]]);

/// Visits each loaded file with its name, which is empty for the program, and its constant parts.
pub fn for_each_file(mut visit: Visit<'_>) {
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes a file that stays mapped during this call, and `visit` is
        // the one given below.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).iter();
            let constants = headers
                .filter(|h| h.p_type == libc::PT_LOAD && h.p_flags & !libc::PF_X == libc::PF_R)
                .map(|h| slice::from_raw_parts((info.dlpi_addr + h.p_vaddr) as _, h.p_filesz as _));
            let path = CStr::from_ptr(info.dlpi_name).to_string_lossy();
            let name = path.rsplit('/').next().unwrap_or_default();
            (*visit.cast::<Visit<'_>>())(name, &Vec::from_iter(constants));
        }
        0
    }
    // SAFETY: `each` takes the pointer for what it is.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}
