//! How a spec stores K, or V, and what that asks of their tensors.

use heedful_hal::{Memory, View};
use heedful_kernels::Operand;

use crate::{
    DType, KvFormat, KvType, Result, Spec,
    error::ensure,
    tensor::{
        Axis::{self, Broadcast, Exactly},
        Form,
    },
};

/// The names that errors give to one side's tensors and fields.
#[derive(Debug)]
pub(crate) struct Names {
    pub tensor: &'static str,
    pub cache: &'static str,
    pub head_dim: &'static str,
    pub format: &'static str,
    pub scale: &'static str,
    pub scales: &'static str,
}

const K_NAMES: Names = Names {
    tensor: "k",
    cache: "k_cache",
    head_dim: "head_dim",
    format: "k_format",
    scale: "k_scale",
    scales: "k_scales",
};

const V_NAMES: Names = Names {
    tensor: "v",
    cache: "v_cache",
    head_dim: "v_head_dim",
    format: "v_format",
    scale: "v_scale",
    scales: "v_scales",
};

/// The storage of K, or of V.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stored {
    pub names: &'static Names,
    pub dtype: DType,
    pub format: KvFormat,
    pub head_dim: usize,
}

impl Stored {
    /// K's, then V's.
    pub fn of(spec: &Spec) -> [Self; 2] {
        let side = |names, dtype, format, head_dim| Self { names, dtype, format, head_dim };
        [
            side(&K_NAMES, spec.k_dtype, spec.k_format, spec.head_dim),
            side(&V_NAMES, spec.v_dtype, spec.v_format, spec.v_head_dim),
        ]
    }

    /// Refuses a type, format and head size that do not go together.
    pub fn check(&self) -> Result<()> {
        let Self { names, dtype, format, head_dim } = *self;
        let Names { tensor, head_dim: dim_name, format: format_name, scales, .. } = names;
        if let Some(groups) = self.groups() {
            ensure!(
                matches!(dtype, DType::I8 | DType::F8E4M3 | DType::F8E5M2),
                "the dtype of {tensor} is {dtype}, but with {scales} must be i8, f8e4m3 or f8e5m2"
            );
            ensure!(
                groups > 0 && head_dim.is_multiple_of(groups),
                "{scales} has {groups} groups, but they must divide {dim_name}, which is {head_dim}"
            );
        } else if format.block_bytes().is_some() {
            ensure!(
                dtype == DType::U8,
                "the dtype of {tensor} is {dtype}, but must be u8, since {format_name} is {format}"
            );
            ensure!(
                head_dim.is_multiple_of(KvFormat::BLOCK_LEN),
                "{dim_name} is {head_dim}, but must be a multiple of {}, since {format_name} is \
                 {format}",
                KvFormat::BLOCK_LEN
            );
        } else {
            ensure!(
                DType::FLOATS.contains(&dtype) || dtype == DType::I8,
                "the dtype of {tensor} is {dtype}, but must be f32, f16, bf16, f8e4m3, f8e5m2 or \
                 i8, or u8 with a {format_name} such as q8_0"
            );
        }
        Ok(())
    }

    /// Refuses a V that cannot be read from the start of each head of `k`.
    pub fn check_is_start_of(&self, k: &Self) -> Result<()> {
        let (v_head_dim, head_dim) = (self.head_dim, k.head_dim);
        ensure!(
            v_head_dim <= head_dim,
            "v_head_dim is {v_head_dim}, but a latent V must fit in head_dim, which is {head_dim}"
        );
        let formats_agree = match (self.groups(), k.groups()) {
            (Some(1), Some(groups)) => v_head_dim <= head_dim / groups,
            (Some(v_groups), Some(groups)) => v_head_dim / v_groups == head_dim / groups,
            _ => self.format == k.format,
        };
        ensure!(
            self.dtype == k.dtype && formats_agree,
            "v is {} ({}) and k is {} ({}), but a latent V must be stored as the start of K is",
            self.dtype,
            self.format,
            k.dtype,
            k.format
        );
        Ok(())
    }

    /// The one scale of the whole tensor. Integers that have no other must state it, since a default
    /// would round values to whole numbers.
    pub fn scale(&self, stated: Option<f32>) -> Result<f32> {
        let Names { tensor, scale, scales, .. } = self.names;
        ensure!(
            stated.is_some() || (self.dtype, self.format) != (DType::I8, KvFormat::Elements),
            "{tensor} is stored in i8 with no scale: give {scales}, or state a {scale}, which is 1 \
             if the values are whole numbers"
        );
        Ok(stated.unwrap_or(1.0))
    }

    /// Refuses calibrated scales that would lose a head's values, if the host can read them.
    pub fn check_shared_scales<M: Memory + ?Sized>(
        &self,
        Operand { view, shape, strides }: Operand<View<'_, M>>,
        stored_shape: [usize; 4],
    ) -> Result<()> {
        let is_shared = shape[..2] == [1, 1] && stored_shape[..2] != [1, 1];
        let Some(bytes) = view.memory().on_host().filter(|_| is_shared) else { return Ok(()) };
        let (scales, _) = bytes[view.byte_range()].as_chunks();
        for (head, group) in (0..shape[2]).flat_map(|head| (0..shape[3]).map(move |i| (head, i))) {
            let scale = f32::from_le_bytes(scales[head * strides[2] + group]);
            ensure!(
                scale.is_finite() && scale != 0.0,
                "{}[{head}][{group}] is {scale}, but a scale that all tokens share must be finite \
                 and not 0",
                self.names.scales
            );
        }
        Ok(())
    }

    /// The scales that a head has, if there is a tensor of them.
    pub fn groups(&self) -> Option<usize> {
        self.kv_type().groups()
    }

    fn kv_type(&self) -> KvType {
        KvType { dtype: self.dtype, format: self.format }
    }

    /// The elements that a head is stored in.
    pub fn stored_len(&self) -> usize {
        self.format.stored_len(self.head_dim)
    }

    /// The bytes of one head, with its scales if each head of each token has its own.
    pub fn head_bytes(&self) -> usize {
        self.kv_type().head_bytes(self.head_dim)
    }

    /// The form of the stored tensor.
    pub fn form(&self, name: &'static str, outer: [Axis; 3]) -> Form {
        let inner = if self.dtype == DType::U8 { "a head's bytes" } else { self.names.head_dim };
        Form::rows(name, self.dtype, outer, Exactly(inner, self.stored_len()))
    }

    /// Kernels read a block's f16 in place.
    pub fn check_alignment<M: Memory + ?Sized>(
        &self,
        name: &str,
        Operand { view, strides, .. }: Operand<View<'_, M>>,
    ) -> Result<()> {
        let (format, start) = (self.format, view.byte_range().start);
        let is_even = strides.iter().fold(start, |bits, stride| bits | stride).is_multiple_of(2);
        ensure!(
            is_even || format.block_bytes().is_none() || view.byte_len() == 0,
            "{name} starts at byte {start} and has strides {strides:?}, but {format} needs them \
             all to be even"
        );
        Ok(())
    }

    /// The form of the scales, if they are `given`, for a stored tensor with these axes and shape.
    pub fn scales_form(
        &self,
        given: bool,
        [rows, tokens]: [&'static str; 2],
        shape: [usize; 4],
    ) -> Result<Option<Form>> {
        let (Names { scales, format: format_name, .. }, format) = (self.names, self.format);
        ensure!(
            given == self.groups().is_some(),
            "{scales} is {}, but the spec's {format_name} is {format}",
            if given { "given" } else { "not given" }
        );
        let heads = Broadcast("kv_heads", shape[2]);
        let outer = [Broadcast(rows, shape[0]), Broadcast(tokens, shape[1]), heads];
        Ok(self
            .groups()
            .map(|groups| Form::rows(scales, DType::F32, outer, Exactly("groups", groups))))
    }
}
