//! A contiguous tensor in host memory, of any element type.

use std::fmt;

use heedful::{DType, Device, DeviceTensor, Error, Result};

use crate::ensure;

/// An element made of this byte is NaN in every float type, and true in a mask.
pub(crate) const POISON: u8 = 0xFF;

/// A contiguous tensor that owns its little-endian elements.
#[derive(Clone, PartialEq, Eq)]
pub struct HostTensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl HostTensor {
    /// Takes elements that are already encoded as `dtype`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let (needed, given) = (byte_len(dtype.size(), shape)?, bytes.len());
        ensure!(
            needed == given,
            "a {dtype} tensor of shape {shape:?} has {needed} bytes, but the data has {given}"
        );
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// Rounds `values` to `dtype`.
    pub fn from_f32(dtype: DType, shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::from_bytes(dtype, shape, dtype.encode_all(values))
    }

    /// Takes indices, such as key ranges and key lists, with no rounding.
    pub fn from_i32(shape: &[usize], values: &[i32]) -> Result<Self> {
        Self::from_bytes(DType::I32, shape, values.iter().flat_map(|x| x.to_le_bytes()).collect())
    }

    /// Rounds `value(index)` to `dtype` for each flat index in turn.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut value: impl FnMut(usize) -> f32,
    ) -> Result<Self> {
        let (len, mut bytes) = (byte_len(dtype.size(), shape)?, Vec::new());
        bytes.try_reserve_exact(len).map_err(|_| too_large(shape))?;
        for index in 0..len / dtype.size() {
            match (dtype.size(), dtype.encode(value(index))) {
                (1, bits) => bytes.push(bits as u8),
                (2, bits) => bytes.extend_from_slice(&(bits as u16).to_le_bytes()),
                (_, bits) => bytes.extend_from_slice(&bits.to_le_bytes()),
            }
        }
        Self::from_bytes(dtype, shape, bytes)
    }

    /// Uniform values of mean 0 and variance 1.
    pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::from_fn(dtype, shape, |_| unit_uniform(&mut rng))
    }

    /// Copies the tensor to a device.
    pub fn upload<D: Device>(&self, device: &D) -> Result<DeviceTensor<D>> {
        DeviceTensor::from_bytes(device, self.dtype, &self.shape, &self.bytes)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Elements along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as they are stored.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements' values.
    pub fn to_f32(&self) -> Vec<f32> {
        self.dtype.decode_all(&self.bytes)
    }

    /// The `index`th run along the last axis, as it is stored.
    pub(crate) fn row(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.row_bytes()..][..self.row_bytes()]
    }

    pub(crate) fn row_mut(&mut self, index: usize) -> &mut [u8] {
        let len = self.row_bytes();
        &mut self.bytes[index * len..][..len]
    }

    /// The values of one [`row`](Self::row).
    pub(crate) fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        let bits = |element: &[u8]| element.iter().rfold(0, |bits, &b| bits << 8 | u32::from(b));
        self.row(row).chunks_exact(self.dtype.size()).map(move |e| self.dtype.decode(bits(e)))
    }

    /// One [`row`](Self::row) of an i32 tensor.
    pub(crate) fn indices(&self, row: usize) -> impl Iterator<Item = i32> {
        self.row(row).as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes))
    }

    /// These indices of the first axis.
    pub(crate) fn gather(&self, indices: &[usize]) -> Result<Self> {
        let step = byte_len(self.dtype.size(), &self.shape[1..])?;
        let parts: Vec<_> =
            indices.iter().map(|index| &self.bytes[index * step..][..step]).collect();
        Self::from_bytes(self.dtype, &[&[indices.len()], &self.shape[1..]].concat(), parts.concat())
    }

    /// The tensor with its last two axes swapped.
    pub(crate) fn transposed(&self) -> Result<Self> {
        let (mut shape, size, width) = (self.shape.clone(), self.dtype.size(), self.row_len());
        let (rank, mut bytes) = (shape.len(), Vec::new());
        shape.swap(rank - 2, rank - 1);
        for matrix in self.bytes.chunks((shape[rank - 1] * self.row_bytes()).max(1)) {
            for column in 0..width {
                bytes.extend(matrix.chunks(size).skip(column).step_by(width).flatten());
            }
        }
        Self::from_bytes(self.dtype, &shape, bytes)
    }

    /// Refuses another type, by the name that a case file gives the tensor.
    pub(crate) fn check_dtype(&self, name: &str, wanted: DType) -> Result<()> {
        ensure!(self.dtype == wanted, "{name} is {}, but must be {wanted}", self.dtype);
        Ok(())
    }

    pub(crate) fn wrong_shape(&self, name: &str, axes: &str) -> Error {
        Error::Invalid(format!("{name} has shape {:?}, but must be [{axes}]", self.shape))
    }

    /// The sizes of a tensor that must have just these `axes`.
    pub(crate) fn sizes<const N: usize>(&self, name: &str, axes: &str) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|_| self.wrong_shape(name, axes))
    }

    /// Rounds `value` into one element of the `row`th run along the last axis.
    pub(crate) fn set(&mut self, row: usize, column: usize, value: f32) {
        let (size, bits) = (self.dtype.size(), self.dtype.encode(value).to_le_bytes());
        self.row_mut(row)[column * size..][..size].copy_from_slice(&bits[..size]);
    }

    /// A tensor that is NaN, or true, throughout.
    pub(crate) fn poison(dtype: DType, shape: &[usize]) -> Result<Self> {
        let (len, mut bytes) = (byte_len(dtype.size(), shape)?, Vec::new());
        bytes.try_reserve_exact(len).map_err(|_| too_large(shape))?;
        bytes.resize(len, POISON);
        Self::from_bytes(dtype, shape, bytes)
    }

    /// How many runs along the last axis there are.
    pub(crate) fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The size of the last axis.
    pub(crate) fn row_len(&self) -> usize {
        self.shape.last().map_or(1, |&len| len)
    }

    fn row_bytes(&self) -> usize {
        self.row_len() * self.dtype.size()
    }
}

/// Refuses expected values, if there are any, of another number than the result's elements.
pub(crate) fn check_count(name: &str, values: &Option<Vec<f64>>, wanted: usize) -> Result<()> {
    let given = values.as_ref().map_or(wanted, Vec::len);
    ensure!(given == wanted, "{name} has {given} elements, but must have {wanted}");
    Ok(())
}

/// The indices of three axes of these sizes, in the order of a contiguous tensor.
pub(crate) fn in_order([a, b, c]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..a * b * c).map(move |row| [row / c / b, row / c % b, row % c])
}

pub(crate) fn unit_uniform(rng: &mut fastrand::Rng) -> f32 {
    (2.0 * rng.f32() - 1.0) * 3f32.sqrt()
}

/// The size of a tensor. Its other axes must be addressable even if one of them is empty.
pub(crate) fn byte_len(element_bytes: usize, shape: &[usize]) -> Result<usize> {
    let bytes = shape.iter().try_fold(element_bytes, |bytes, &size| bytes.checked_mul(size.max(1)));
    let bytes = bytes.filter(|&bytes| bytes <= usize::MAX / 8).ok_or_else(|| too_large(shape))?;
    Ok(if shape.contains(&0) { 0 } else { bytes })
}

fn too_large(shape: &[usize]) -> Error {
    Error::Invalid(format!("shape {shape:?} is too large for memory"))
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostTensor({} {:?})", self.dtype, self.shape)
    }
}
