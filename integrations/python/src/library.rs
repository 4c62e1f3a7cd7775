//! PyTorch, once one of its tensors has been seen, and the helpers that are written in Python.

use std::path::PathBuf;

use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::{call::PyCallArgs, prelude::*, sync::PyOnceLock};

use crate::openmp::OpenMp;

static HELPERS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// Calls a function of `heedful._library`.
pub fn ask<'py>(
    py: Python<'py>,
    function: &str,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let helpers = HELPERS.get_or_try_init(py, || py.import("heedful._library").map(Bound::unbind));
    helpers?.bind(py).call_method1(function, arguments)
}

/// The names that every call needs. Looking them up each time would show in a short decode.
pub struct Torch {
    /// `Tensor` and `Parameter`, whose memory is their meaning.
    plain_types: [Py<PyAny>; 2],
    exchange: Option<ExchangeApi>,
    pub empty_like: Py<PyAny>,
    pub get_num_threads: Py<PyAny>,
    /// The extension module, through which PyTorch's C symbols are found.
    pub extension: PathBuf,
    pub openmp: Option<OpenMp>,
}

// SAFETY: DLPack's exchange API is a constant table that lives as long as the process.
unsafe impl Send for Torch {}
// SAFETY: as above.
unsafe impl Sync for Torch {}

impl Torch {
    pub fn load(py: Python<'_>) -> PyResult<&'static Self> {
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let (tensor, nn) = (torch.getattr("Tensor")?, torch.getattr("nn")?);
            let extension: PathBuf = torch.getattr("_C")?.getattr("__file__")?.extract()?;
            // The table is an attribute of the type, but is looked up from an object.
            let sample = ask(py, "plain_tensor", ())?;
            Ok(Self {
                exchange: ExchangeApi::from_object(sample.as_borrowed())?,
                plain_types: [tensor.unbind(), nn.getattr("Parameter")?.unbind()],
                empty_like: torch.getattr("empty_like")?.unbind(),
                get_num_threads: torch.getattr("get_num_threads")?.unbind(),
                openmp: OpenMp::linked_to(&extension),
                extension,
            })
        })
    }

    /// What views a plain tensor without making a capsule.
    pub fn exchange_for(
        object: &Bound<'_, PyAny>,
    ) -> Option<(&'static Self, &'static ExchangeApi)> {
        let (torch, kind) = (TORCH.get(object.py())?, object.get_type_ptr().cast());
        let is_plain = torch.plain_types.iter().any(|plain| plain.as_ptr() == kind);
        Some((torch, torch.exchange.as_ref().filter(|_| is_plain)?))
    }
}
