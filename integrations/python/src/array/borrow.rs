//! Viewing Python's arrays through DLPack, and making new ones beside them.

use std::ffi::c_void;

use dlpark::{
    TensorRef,
    ffi::{DLDevice, DLDeviceType},
    python::{DlpackStream, StreamArg, consumer::stream, from_dlpack},
};
use heedful::{
    DType,
    dynamic::{DeviceName, Family},
};
use pyo3::{intern, prelude::*, types::PyTuple};

use super::{Array, Element, HOST};
use crate::{
    error::{Exception, Result, require},
    library::{Torch, ask},
};

/// The types that kernels read an argument in. Its library converts any other, or refuses it.
#[derive(Clone, Copy)]
pub enum Wanted {
    AsItIs,
    Float32,
    Int32,
    Bool,
    BoolOrFloat32,
}

impl Wanted {
    /// The function of `heedful._library` that gives a usable copy.
    fn converter(self) -> &'static str {
        match self {
            Self::AsItIs => "copied",
            Self::Float32 => "as_float32",
            Self::Int32 => "as_int32",
            Self::Bool => "as_bool",
            Self::BoolOrFloat32 => "as_bool_or_float32",
        }
    }

    fn admits(self, element: Element) -> bool {
        matches!(
            (self, element),
            (Self::AsItIs, _)
                | (Self::Float32 | Self::BoolOrFloat32, Element::Known(DType::F32))
                | (Self::Bool | Self::BoolOrFloat32, Element::Known(DType::Bool))
                | (Self::Int32, Element::Known(DType::I32))
        )
    }
}

impl Array {
    /// An array that is read: in place if kernels can, and otherwise from a copy.
    pub fn read(name: &'static str, object: &Bound<'_, PyAny>, wanted: Wanted) -> Result<Self> {
        if let Some(array) = Self::view(name, object)?.filter(|x| wanted.admits(x.element)) {
            return Ok(array);
        }
        let copy = ask(object.py(), wanted.converter(), (name, object))?;
        Self::view(name, &copy)?.ok_or_else(|| unreadable(name, "it has no memory of its own"))
    }

    /// An array of the caller's that is written in place.
    pub fn write(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let array = Self::view(name, &ask(object.py(), "writable", (name, object))?)?;
        let message = "must be aligned, with no negative stride and a last stride of 1";
        array.ok_or_else(|| heedful::Error::Invalid(format!("{name} {message}")).into())
    }

    /// An array that has just been made for a result.
    pub fn result(object: &Bound<'_, PyAny>) -> Result<Self> {
        let array = Self::viewed("the result", object, true)?;
        array.ok_or_else(|| unreadable("the result", "its last axis is not contiguous"))
    }

    /// `None` if kernels cannot follow its strides.
    pub fn view(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Option<Self>> {
        Self::viewed(name, object, false)
    }

    fn viewed(name: &'static str, object: &Bound<'_, PyAny>, is_new: bool) -> Result<Option<Self>> {
        let py = object.py();
        if let Some((torch, view)) = Torch::view(object, is_new)?
            // SAFETY: no Python code runs while its shape and strides are read.
            && let Ok(view) = unsafe { TensorRef::from_raw(&view) }
        {
            let mut array = Self::of(name, view);
            if let Ok(Some(array)) = &mut array {
                (array.torch, array.object) = (Some(torch), Some(object.clone().unbind()));
            }
            return array;
        }
        let (object, is_tensor): (Bound<'_, PyAny>, bool) =
            ask(py, "readable", (name, object))?.extract()?;
        let capsule = from_dlpack(object.as_borrowed(), Some(&SameStream), None)
            .map_err(|error| unreadable(name, error.value(py)))?;
        let view = capsule.validate().map_err(|error| unreadable(name, error))?;
        let array = Self::of(name, view)?;
        let torch = is_tensor.then(|| Torch::load(py)).transpose()?;
        let (object, _owner) = (Some(object.unbind()), Some(Box::new(capsule) as _));
        Ok(array.map(|array| Self { torch, object, _owner, ..array }))
    }

    /// The caller must keep the view's owner in the result.
    fn of(name: &'static str, view: TensorRef<'_>) -> Result<Option<Self>> {
        let DLDevice { device_type, device_id } = view.device();
        let device = match device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => HOST,
            DLDeviceType::CUDA => DeviceName::new(Family::Cuda, device_id as usize),
            _ => return Err(unreadable(name, "it must be on the CPU or on CUDA")),
        };
        let origin = view.data_ptr().cast::<u8>().cast_mut().wrapping_add(view.byte_offset() as _);
        let strides = view.strides_or_compact().map_err(|error| unreadable(name, error))?;
        // SAFETY: DLPack promises that all elements lie in one allocation, which the owner keeps.
        Ok(unsafe {
            Self::new(name, (view.dtype().into(), device), origin, view.shape(), &strides)
        })
    }

    /// Refuses an array on any other device.
    pub fn check_on(&self, device: DeviceName) -> Result<()> {
        let text = |name: DeviceName| {
            if name == HOST { "the CPU".into() } else { format!("cuda:{}", name.index) }
        };
        let Self { name, device: own, .. } = *self;
        require!(own == device, "{name} is on {}, but must be on {}", text(own), text(device));
        Ok(())
    }

    pub fn on(self, device: DeviceName) -> Result<Self> {
        self.check_on(device).map(|()| self)
    }

    pub fn object<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.object.as_ref().expect("it came from Python").bind(py)
    }

    /// A contiguous array of this one's library, type and device.
    pub fn new_empty<'py>(&self, py: Python<'py>, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
        let (object, shape) = (self.object(py), PyTuple::new(py, shape)?);
        match self.torch {
            // PyTorch parses separate numbers twice as fast as a tuple.
            Some(_) => object.call_method1(intern!(py, "new_empty"), shape),
            None => ask(py, "empty_ndarray", (object, shape)),
        }
    }

    /// An array whose axes also lie in memory in this one's order.
    pub fn empty_like<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.torch {
            Some(torch) => torch.empty_like.bind(py).call1((self.object(py),)),
            None => ask(py, "empty_ndarray", (self.object(py),)),
        }
    }
}

fn unreadable(name: &str, why: impl std::fmt::Display) -> Exception {
    Exception::Type(format!("{name} cannot be read: {why}"))
}

/// Tells an array's library that its own current stream will be used, so nothing need be ordered.
struct SameStream;

// SAFETY: it names no stream.
unsafe impl DlpackStream for SameStream {
    fn as_python_arg(&self, _: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        let has_streams = device.device_type == DLDeviceType::CUDA;
        Ok(if has_streams { stream::no_sync() } else { stream::none() })
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, _: *mut c_void) -> PyResult<bool> {
        Ok(true)
    }
}
