//! Element types and the formats of K and V, as numbers that C can pass.

use heedful::{DType, KvFormat, Result, bail, ensure};

/// The type of a tensor's elements.
pub type heedful_dtype = u32;

pub const HEEDFUL_F32: heedful_dtype = 1;
pub const HEEDFUL_F16: heedful_dtype = 2;
pub const HEEDFUL_BF16: heedful_dtype = 3;
/// The 8-bit float that reaches 448. K and V only.
pub const HEEDFUL_F8E4M3: heedful_dtype = 4;
/// The 8-bit float that reaches 57,344. K and V only.
pub const HEEDFUL_F8E5M2: heedful_dtype = 5;
/// One byte, true unless it is zero. Masks only.
pub const HEEDFUL_BOOL: heedful_dtype = 6;
/// K and V only.
pub const HEEDFUL_I8: heedful_dtype = 7;
/// The bytes of K or V in a block format.
pub const HEEDFUL_U8: heedful_dtype = 8;
/// Key lists only.
pub const HEEDFUL_I32: heedful_dtype = 9;

/// How the stored elements of K or of V give its values.
pub type heedful_kv_format = u32;

/// Each element is its own value.
pub const HEEDFUL_FORMAT_ELEMENTS: heedful_kv_format = 0;
/// Each 8-bit element is multiplied by its group's entry in a tensor of scales.
pub const HEEDFUL_FORMAT_SCALED: heedful_kv_format = 1;
/// ggml's blocks of 32 values in 34 bytes. The tensor is HEEDFUL_U8, with a last axis of bytes.
pub const HEEDFUL_FORMAT_Q8_0: heedful_kv_format = 2;
/// ggml's blocks of 32 values in 18 bytes, likewise.
pub const HEEDFUL_FORMAT_Q4_0: heedful_kv_format = 3;
/// ggml's blocks of 20 bytes, likewise. Only the CPU has this and the formats that follow.
pub const HEEDFUL_FORMAT_Q4_1: heedful_kv_format = 4;
/// ggml's blocks of 22 bytes.
pub const HEEDFUL_FORMAT_Q5_0: heedful_kv_format = 5;
/// ggml's blocks of 24 bytes.
pub const HEEDFUL_FORMAT_Q5_1: heedful_kv_format = 6;
/// ggml's blocks of 18 bytes, with uneven levels.
pub const HEEDFUL_FORMAT_IQ4_NL: heedful_kv_format = 7;

/// The type in the field `owner->field`.
pub(crate) fn dtype(owner: &str, field: &str, value: heedful_dtype) -> Result<DType> {
    Ok(match value {
        HEEDFUL_F32 => DType::F32,
        HEEDFUL_F16 => DType::F16,
        HEEDFUL_BF16 => DType::BF16,
        HEEDFUL_F8E4M3 => DType::F8E4M3,
        HEEDFUL_F8E5M2 => DType::F8E5M2,
        HEEDFUL_BOOL => DType::Bool,
        HEEDFUL_I8 => DType::I8,
        HEEDFUL_U8 => DType::U8,
        HEEDFUL_I32 => DType::I32,
        _ => bail!("{owner}->{field} is {value}, which is no heedful_dtype"),
    })
}

/// The format of `tensor`, which is "k" or "v".
pub(crate) fn kv_format(tensor: &str, value: heedful_kv_format, groups: usize) -> Result<KvFormat> {
    ensure!(
        groups == 0 || value == HEEDFUL_FORMAT_SCALED,
        "spec->{tensor}_scale_groups is {groups}, but {tensor}_format is not HEEDFUL_FORMAT_SCALED"
    );
    Ok(match value {
        HEEDFUL_FORMAT_ELEMENTS => KvFormat::Elements,
        HEEDFUL_FORMAT_SCALED => KvFormat::Scaled { groups: groups.max(1) },
        HEEDFUL_FORMAT_Q8_0 => KvFormat::Q8_0,
        HEEDFUL_FORMAT_Q4_0 => KvFormat::Q4_0,
        HEEDFUL_FORMAT_Q4_1 => KvFormat::Q4_1,
        HEEDFUL_FORMAT_Q5_0 => KvFormat::Q5_0,
        HEEDFUL_FORMAT_Q5_1 => KvFormat::Q5_1,
        HEEDFUL_FORMAT_IQ4_NL => KvFormat::Iq4Nl,
        _ => bail!("spec->{tensor}_format is {value}, which is no heedful_kv_format"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_format_has_a_number() {
        let numbered = (HEEDFUL_FORMAT_Q8_0..).map_while(|value| kv_format("k", value, 0).ok());
        assert_eq!(Vec::from_iter(numbered), KvFormat::BLOCKS);
    }
}
