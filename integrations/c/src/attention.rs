//! A kind of layer on a device.

use std::mem::MaybeUninit;

use heedful::{Attention, DType, KeyLists, KvFormat, Result, Spec, dynamic::AnyDevice, ensure};

use crate::{
    dtype::{dtype, heedful_dtype, heedful_kv_format, kv_format},
    pointer::{Growable, create, given},
    runtime::heedful_runtime,
    status::{destroy, heedful_status},
};

/// The heads, types and features of an attention layer. Layers that agree in these share plans.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_spec {
    pub struct_size: usize,
    /// Query heads: a whole multiple of `kv_heads`.
    pub q_heads: usize,
    pub kv_heads: usize,
    /// The size of a head of Q and of K.
    pub head_dim: usize,
    /// The size of a head of V and of the output. The default is `head_dim`.
    pub v_head_dim: usize,
    /// The type of Q, of the output, and of new keys and values before they are appended.
    pub dtype: heedful_dtype,
    /// The type that K is stored in. The default is `dtype`, or HEEDFUL_U8 for blocks.
    pub k_dtype: heedful_dtype,
    /// Likewise for V.
    pub v_dtype: heedful_dtype,
    pub k_format: heedful_kv_format,
    pub v_format: heedful_kv_format,
    /// With HEEDFUL_FORMAT_SCALED, how many groups a head of K is cut into. The default is 1.
    pub k_scale_groups: usize,
    /// Likewise for V.
    pub v_scale_groups: usize,
    /// Keys in a page of the KV cache, or 0 if K and V are plain tensors.
    pub page_size: usize,
    /// The most key ranges that a query may have, or 0 if batches give none.
    pub key_ranges: usize,
    /// The most entries in a list of `key_indices`, or 0 if layers give none.
    pub key_indices: usize,
    /// The keys that one such entry stands for. The default is 1.
    pub index_block: usize,
    /// Each of these five says that every layer gives the input of that name.
    pub softcap: bool,
    pub sinks: bool,
    pub alibi_slopes: bool,
    pub mask: bool,
    pub bias: bool,
    /// Whether a row has the same bits however its prompt is cut into steps.
    pub invariant: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_spec {}

impl heedful_spec {
    fn to_spec(self) -> Result<Spec> {
        ensure!(
            self.index_block == 0 || self.key_indices != 0,
            "spec->index_block is {}, but key_indices is 0",
            self.index_block
        );
        let set = |size: usize| (size != 0).then_some(size);
        let q_dtype = dtype("spec", "dtype", self.dtype)?;
        let k_format = kv_format("k", self.k_format, self.k_scale_groups)?;
        let v_format = kv_format("v", self.v_format, self.v_scale_groups)?;
        let stored = |field, value, format: KvFormat| match value {
            0 => Ok(format.block_bytes().map_or(q_dtype, |_| DType::U8)),
            _ => dtype("spec", field, value),
        };
        let index_block = self.index_block.max(1);
        Ok(Spec {
            q_heads: self.q_heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            v_head_dim: set(self.v_head_dim).unwrap_or(self.head_dim),
            dtype: q_dtype,
            k_dtype: stored("k_dtype", self.k_dtype, k_format)?,
            v_dtype: stored("v_dtype", self.v_dtype, v_format)?,
            k_format,
            v_format,
            page_size: set(self.page_size),
            key_ranges: set(self.key_ranges),
            key_lists: set(self.key_indices).map(|entries| KeyLists { entries, index_block }),
            softcap: self.softcap,
            sinks: self.sinks,
            alibi: self.alibi_slopes,
            mask: self.mask,
            bias: self.bias,
            invariant: self.invariant,
        })
    }
}

/// Attention of one spec on one device: the maker of plans.
pub struct heedful_attention(pub(crate) Attention<AnyDevice>);

/// Checks a spec, and says HEEDFUL_UNSUPPORTED if the device cannot run it. This is cheap: nothing
/// is compiled until a plan is made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_attention_create(
    runtime: Option<&heedful_runtime>,
    spec: *const heedful_spec,
    attention: Option<&mut MaybeUninit<*mut heedful_attention>>,
) -> heedful_status {
    create("attention", attention, || {
        // SAFETY: the header's rules.
        let spec = unsafe { heedful_spec::read("spec", spec) }?.to_spec()?;
        Attention::new(&given("runtime", runtime)?.runtime, spec).map(heedful_attention)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_attention_destroy(attention: Option<Box<heedful_attention>>) {
    destroy(attention);
}
