//! Python's arrays as Heedful's tensors.

mod foreign;
mod format;
mod gather;
mod viewed;

use dlpark::ffi::{DLDataType, DLDataTypeCode};
pub use foreign::{ArrayMemory, Foreign, Location};
pub use format::Format;
use heedful::{
    DType, Strided, Tensor, TensorMut,
    hal::{View, ViewMut, cpu::HostBuffer},
};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::PyBytes,
};
pub use viewed::Viewed;

use crate::error::{Result, require};

/// An array that is read: in place, unless kernels cannot follow its strides.
pub struct Input {
    array: Foreign,
    dtype: DType,
    strides: Vec<usize>,
    copy: Option<HostBuffer>,
}

impl Input {
    pub fn borrow(name: &'static str, object: &Bound<'_, PyAny>, on: Location) -> Result<Self> {
        let array = Foreign::borrow(name, object, on)?;
        let dtype = dtype(&array)?;
        if let Some(strides) = array.kernel_strides() {
            return Ok(Self { array, dtype, strides, copy: None });
        }
        if on != Location::Host {
            return Err(unusable_strides(&array).into());
        }
        // Outer axes that are broadcast stay so, or the copy could be far larger than the array.
        let (mut stored, mut strides, mut stride) = (array.shape.clone(), vec![], 1usize);
        for (axis, size) in stored.iter_mut().enumerate().rev() {
            let is_broadcast = array.strides[axis] == 0 && !strides.is_empty();
            *size = if is_broadcast { 1 } else { *size };
            strides.insert(0, if is_broadcast { 0 } else { stride });
            stride = stride.saturating_mul(*size);
        }
        let copy = Some(object.py().detach(|| array.gather(&stored))?);
        Ok(Self { array, dtype, strides, copy })
    }

    pub fn tensor<M: ArrayMemory + ?Sized>(&self) -> Result<Tensor<'_, M>> {
        let memory = M::of(&self.array, self.copy.as_deref());
        let memory = memory.ok_or_else(|| elsewhere(self.array.name))?;
        Ok(Tensor::strided(View::new(memory), self.dtype, &self.array.shape, &self.strides)?)
    }

    pub fn foreign(&self) -> &Foreign {
        &self.array
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Reads K or V as `format` says.
    pub fn stored_as(self, format: Format) -> Result<Self> {
        Ok(Self { dtype: format.dtype(self.array.name, self.dtype)?, ..self })
    }
}

/// An array that is written in place.
pub struct Output {
    array: Foreign,
    dtype: DType,
    strides: Vec<usize>,
}

impl Output {
    pub fn borrow(name: &'static str, object: &Bound<'_, PyAny>, on: Location) -> Result<Self> {
        let array = Foreign::borrow(name, object, on)?;
        require!(!array.is_read_only(), "{name} is read-only, but must be writable");
        let strides = array.kernel_strides().ok_or_else(|| unusable_strides(&array))?;
        Ok(Self { dtype: dtype(&array)?, array, strides })
    }

    /// Writes K or V as `format` says.
    pub fn stored_as(self, format: Format) -> Result<Self> {
        Ok(Self { dtype: format.dtype(self.array.name, self.dtype)?, ..self })
    }

    /// Refuses to share memory with any of the arrays that are in use beside it.
    pub fn check_apart<'a>(&self, others: impl IntoIterator<Item = &'a Foreign>) -> Result<()> {
        for other in others {
            let (name, other_name) = (self.array.name, other.name);
            require!(!self.array.overlaps(other), "{name} must not share memory with {other_name}");
        }
        Ok(())
    }

    /// # Safety
    ///
    /// It must have passed [`check_apart`](Self::check_apart) with every array whose tensor is in
    /// use at the same time.
    pub unsafe fn tensor<M: ArrayMemory + ?Sized>(&mut self) -> Result<TensorMut<'_, M>> {
        let (name, shape) = (self.array.name, self.array.shape.clone());
        // SAFETY: the caller has ruled out overlap.
        let view =
            ViewMut::new(unsafe { M::of_mut(&mut self.array) }.ok_or_else(|| elsewhere(name))?);
        Ok(TensorMut::strided(view, self.dtype, &shape, &self.strides)?)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn foreign(&self) -> &Foreign {
        &self.array
    }
}

/// `out` and perhaps `lse`, known to share no memory with each other or with a call's inputs.
pub struct Results {
    out: Output,
    lse: Option<Output>,
}

impl Results {
    pub fn borrow(
        out: &Bound<'_, PyAny>,
        lse: Option<&Bound<'_, PyAny>>,
        on: Location,
    ) -> Result<Self> {
        let lse = lse.map(|lse| Output::borrow("lse", lse, on)).transpose()?;
        Ok(Self { out: Output::borrow("out", out, on)?, lse })
    }

    /// # Safety
    ///
    /// `inputs` must be all the other arrays whose tensors are in use at the same time.
    pub unsafe fn outputs<'a, M: ArrayMemory + ?Sized>(
        &mut self,
        inputs: impl Iterator<Item = &'a Input> + Clone,
        heads_first: bool,
    ) -> Result<heedful::Outputs<'_, M>> {
        let inputs = inputs.map(Input::foreign);
        self.out.check_apart(inputs.clone())?;
        if let Some(lse) = &self.lse {
            lse.check_apart(inputs)?;
            lse.check_apart([self.out.foreign()])?;
        }
        // SAFETY: both have just been checked against each other and against the inputs.
        let (out, lse) = unsafe { (self.out.tensor()?, self.lse.as_mut().map(|lse| lse.tensor())) };
        let outputs = heedful::Outputs::new(tokens_first(out, heads_first)?);
        Ok(match lse {
            Some(lse) => outputs.lse(lse?),
            None => outputs,
        })
    }
}

/// Views `[batch or pages, heads, tokens, dim]` in Heedful's order, if `heads_first` says that
/// four axes mean that.
pub fn tokens_first<V>(tensor: Strided<V>, heads_first: bool) -> Result<Strided<V>> {
    Ok(if heads_first && tensor.shape().len() == 4 { tensor.transpose(1, 2)? } else { tensor })
}

/// The sizes of the last three axes, which are tokens, heads and the size of a head.
pub fn last_axes(name: &str, shape: &[usize]) -> Result<[usize; 3]> {
    require!(shape.len() >= 3, "{name} has shape {shape:?}, but must end in tokens, heads and dim");
    Ok(shape.last_chunk().copied().unwrap_or_default())
}

/// The bytes of a contiguous array, or the first `most` of them, for Python to look a plan up by.
#[pyfunction]
#[pyo3(signature = (array, most = usize::MAX))]
pub fn contents<'py>(array: &Bound<'py, PyAny>, most: usize) -> Result<Bound<'py, PyBytes>> {
    let borrowed = Foreign::borrow("the plan", array, Location::Host)?;
    let bytes = borrowed.bytes();
    Ok(PyBytes::new(array.py(), &bytes[..most.min(bytes.len())]))
}

fn dtype(array: &Foreign) -> Result<DType> {
    Ok(known_dtype(array.dtype).ok_or_else(|| wrong_type(array, "float32, float16 or bfloat16"))?)
}

fn known_dtype(DLDataType { code, bits, lanes }: DLDataType) -> Option<DType> {
    Some(match (code, bits, lanes) {
        (DLDataTypeCode::FLOAT, 32, 1) => DType::F32,
        (DLDataTypeCode::FLOAT, 16, 1) => DType::F16,
        (DLDataTypeCode::BFLOAT, 16, 1) => DType::BF16,
        (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => DType::F8E4M3,
        (DLDataTypeCode::FLOAT8_E5M2, 8, 1) => DType::F8E5M2,
        (DLDataTypeCode::BOOL, 8, 1) => DType::Bool,
        (DLDataTypeCode::INT, 8, 1) => DType::I8,
        (DLDataTypeCode::UINT, 8, 1) => DType::U8,
        (DLDataTypeCode::INT, 32, 1) => DType::I32,
        _ => return None,
    })
}

fn unusable_strides(Foreign { name, strides, .. }: &Foreign) -> PyErr {
    PyValueError::new_err(format!(
        "{name} has strides {strides:?}, but must be aligned, with no negative stride and a last of 1"
    ))
}

fn elsewhere(name: &str) -> PyErr {
    PyValueError::new_err(format!("{name} is not on the device that runs the call"))
}

pub fn wrong_type(array: &Foreign, wanted: &str) -> PyErr {
    let kind = match array.dtype.code {
        DLDataTypeCode::INT => "int",
        DLDataTypeCode::UINT => "uint",
        DLDataTypeCode::FLOAT => "float",
        DLDataTypeCode::BFLOAT => "bfloat",
        DLDataTypeCode::COMPLEX => "complex",
        DLDataTypeCode::BOOL => "bool",
        _ => "a kind of float",
    };
    let (name, bits) = (array.name, array.dtype.bits);
    PyTypeError::new_err(format!("{name} is {kind}{bits}, but must be {wanted}"))
}
