//! Standing in for PyTorch's own attention kernel on the CPU.
//!
//! The kernel is registered through PyTorch's stable C interface. One in Python would take the GIL,
//! and cost more than a short decode does.

mod losses;
mod serve;
mod shim;

use std::{
    collections::BTreeMap,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use pyo3::prelude::*;
use shim::{Arguments, Registration, Tensor, Word};

use crate::{error::Result, library::Torch};

/// A reason may quote a size, so a program could otherwise make any number of them.
const MOST_REASONS: usize = 64;

static SERVED: AtomicU64 = AtomicU64::new(0);
static PASSED_BACK: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// PyTorch calls Heedful for as long as this lives.
#[pyclass(frozen, module = "heedful._native")]
pub struct Override {
    _registration: Registration,
}

#[pymethods]
impl Override {
    #[new]
    fn new(py: Python<'_>) -> Result<Self> {
        shim::load(Torch::load(py)?)?;
        let operator = c"_scaled_dot_product_flash_attention_for_cpu";
        // SAFETY: `kernel` is written for this operator.
        Ok(Self { _registration: unsafe { Registration::new(operator, kernel) }? })
    }
}

/// # Safety
///
/// The stack must hold the operator's seven arguments. Its two results take their place.
unsafe extern "C-unwind" fn kernel(stack: *mut Word, _: u64, _: u64) {
    // SAFETY: the caller's promise.
    let arguments = unsafe { Arguments::take(stack.cast::<[Word; 7]>().read()) };
    // A panic must not unwind through PyTorch's frames.
    let serve = || serve::serve(&arguments).map_err(|reason| reason.to_string());
    let served = panic::catch_unwind(AssertUnwindSafe(serve));
    let served = served.unwrap_or_else(|_| Err("Heedful panicked".into()));
    count_call(served.as_ref().err().map(String::as_str));
    match served.or_else(|_| arguments.pass_back()) {
        // SAFETY: the caller's promise.
        Ok(results) => unsafe { stack.cast::<[Word; 2]>().write(results.map(Tensor::into_word)) },
        Err(error) => shim::throw(&error),
    }
}

fn passed_back() -> MutexGuard<'static, BTreeMap<String, u64>> {
    PASSED_BACK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts a call as served, or as passed back for a reason.
#[pyfunction]
pub fn count_call(reason: Option<&str>) {
    let Some(reason) = reason else {
        SERVED.fetch_add(1, Ordering::Relaxed);
        return;
    };
    let mut counts = passed_back();
    let is_kept = counts.len() < MOST_REASONS || counts.contains_key(reason);
    *counts.entry(if is_kept { reason } else { "other reasons" }.into()).or_default() += 1;
}

/// The calls that were served, and those that were passed back for each reason.
#[pyfunction]
pub fn counts() -> (u64, BTreeMap<String, u64>) {
    let passed_back = passed_back().clone();
    (SERVED.load(Ordering::Relaxed), passed_back)
}
