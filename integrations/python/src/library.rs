//! PyTorch, once one of its tensors has been seen, and the helpers that are written in Python.

use std::path::PathBuf;

use dlpark::ffi::{
    DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLTensor,
};
use pyo3::{call::PyCallArgs, prelude::*, sync::PyOnceLock, types::PyCapsule};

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
    fill_view: DLPackDLTensorFromPyObjectNoSync,
    is_neg: Py<PyAny>,
    pub empty_like: Py<PyAny>,
    pub get_num_threads: Py<PyAny>,
    /// The extension module, through which PyTorch's C symbols are found.
    pub extension: PathBuf,
    pub openmp: Option<OpenMp>,
}

impl Torch {
    pub fn load(py: Python<'_>) -> PyResult<&'static Self> {
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let (tensor, nn) = (torch.getattr("Tensor")?, torch.getattr("nn")?);
            let extension: PathBuf = torch.getattr("_C")?.getattr("__file__")?.extract()?;
            Ok(Self {
                fill_view: fill_view(&tensor),
                is_neg: tensor.getattr("is_neg")?.unbind(),
                plain_types: [tensor.unbind(), nn.getattr("Parameter")?.unbind()],
                empty_like: torch.getattr("empty_like")?.unbind(),
                get_num_threads: torch.getattr("get_num_threads")?.unbind(),
                openmp: OpenMp::linked_to(&extension),
                extension,
            })
        })
    }

    /// Views a plain tensor without making a capsule, or asking for a stream.
    ///
    /// The view is valid until Python code runs. A tensor that `is_new` cannot be lazily negated.
    pub fn view(
        object: &Bound<'_, PyAny>,
        is_new: bool,
    ) -> PyResult<Option<(&'static Self, DLTensor)>> {
        let (py, kind) = (object.py(), object.get_type_ptr().cast());
        let is_plain = |torch: &&Self| torch.plain_types.iter().any(|own| own.as_ptr() == kind);
        let Some(torch @ Self { fill_view: Some(fill_view), .. }) = TORCH.get(py).filter(is_plain)
        else {
            return Ok(None);
        };
        if !is_new && torch.is_neg.bind(py).call1((object,))?.is_truthy()? {
            return Ok(None);
        }
        let mut view = DLTensor::default();
        // SAFETY: the object is a tensor, and this thread has the GIL.
        if unsafe { fill_view(object.as_ptr().cast(), &mut view) } != 0 {
            // The general way says better what is wrong.
            drop(PyErr::take(py));
            return Ok(None);
        }
        Ok(Some((torch, view)))
    }
}

/// The function of DLPack's exchange API, if the type has the version that is known here.
fn fill_view(tensor: &Bound<'_, PyAny>) -> DLPackDLTensorFromPyObjectNoSync {
    let capsule = tensor.getattr("__dlpack_c_exchange_api__").ok()?;
    let table =
        capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    // SAFETY: a capsule of this name holds a constant table, whose header every version shares.
    unsafe {
        (table.cast::<DLPackExchangeAPIHeader>().as_ref().version.major == 1).then_some(())?;
        table.cast::<DLPackExchangeAPI>().as_ref().dltensor_from_py_object_no_sync
    }
}
