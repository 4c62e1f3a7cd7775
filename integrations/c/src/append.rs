//! Writing to a paged cache: new keys and values by slot mapping, and copies of pages.

use std::{
    mem::MaybeUninit,
    sync::{Mutex, PoisonError},
};

use heedful::{AppendPlan, AppendTensors, Result, copy_pages, dynamic::AnyDevice, ensure};

use crate::{
    attention::heedful_attention,
    pointer::{Growable, array, create, given},
    runtime::{AnyRuntime, heedful_runtime},
    status::{destroy, guard, heedful_status},
    tensor::{Borrowed, Layout, Operands, heedful_tensor},
};

/// The `padding_page` of a cache that has none.
pub const HEEDFUL_NO_PAGE: i32 = -1;

/// One step's slot mapping, checked and on the device. It serves every layer.
pub struct heedful_append_plan {
    plan: AppendPlan<AnyDevice>,
    runtime: AnyRuntime,
    /// Where the last keys went, and the last values, since the plan was filled.
    written: Mutex<[Vec<Layout>; 2]>,
}

impl heedful_append_plan {
    /// # Safety
    ///
    /// `append` is null or valid, and its tensors are the only ones in use.
    unsafe fn write(&self, side: usize, append: *const heedful_append) -> Result<()> {
        // SAFETY: the caller's promise.
        let (mut operands, scale) = unsafe {
            let append = heedful_append::read(SIDES[side], append)?;
            let new = [("new_tokens", append.new_tokens)];
            let outputs = [("cache", append.cache), ("scales", append.scales)];
            (Operands::borrow(self.runtime.device(), new, [], outputs)?, append.scale)
        };
        // Scales that tokens share are only read, so K and V may have the same.
        let (cache, scales) = operands.outputs();
        let computed = scales.filter(|scales| scales.slots() == cache.slots());
        let regions = Vec::from_iter(computed.into_iter().chain([cache]));
        let ([new], [], cache, scales) = operands.views()?;

        // Keys and values come in calls of their own, so only the plan can see that they collide.
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        for (region, other) in
            regions.iter().flat_map(|a| written[1 - side].iter().map(move |b| (a, b)))
        {
            let ([own, others], name) = ([SIDES[side], SIDES[1 - side]], region.name);
            ensure!(
                !region.overlaps(other),
                "the {own}' {name} shares memory with the {others}' {}, which it would overwrite",
                other.name
            );
        }
        let tensors =
            scales.into_iter().fold(AppendTensors::new(new, cache), AppendTensors::scales);
        let tensors = Some(if scale == 0.0 { tensors } else { tensors.scale(scale) });
        let (keys, values) = if side == 0 { (tensors, None) } else { (None, tensors) };
        self.plan.write(keys, values).map(|()| written[side] = regions)
    }
}

const SIDES: [&str; 2] = ["keys", "values"];

/// New keys, or new values, and the cache that they go to.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_append {
    pub struct_size: usize,
    /// `[tokens, kv_heads, dim]` in the spec's `dtype`.
    pub new_tokens: *const heedful_tensor,
    /// `[pages, page_size, kv_heads, dim]`, which is written in the spec's format.
    pub cache: *const heedful_tensor,
    /// With HEEDFUL_FORMAT_SCALED, `[pages, page_size, kv_heads, groups]` in f32. If that has a
    /// scale for each token, it is computed and written. If tokens share scales, they are only read.
    pub scales: *const heedful_tensor,
    /// What everything is divided by first: attend with it as `k_scale` or `v_scale`. 0 states none,
    /// as there.
    pub scale: f32,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_append {}

/// Prepares to store new token `i` at index `slot_mapping[i] % page_size` of page
/// `slot_mapping[i] / page_size`. No slot may come twice.
///
/// A token is skipped if its slot is negative or in `padding_page`, which may be HEEDFUL_NO_PAGE.
/// The plan can be refilled with up to `tokens` slots, rounded up to a power of two.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_append_plan_create(
    attention: Option<&heedful_attention>,
    slot_mapping: *const i64,
    tokens: usize,
    padding_page: i32,
    plan: Option<&mut MaybeUninit<*mut heedful_append_plan>>,
) -> heedful_status {
    create("plan", plan, || {
        let attention = &given("attention", attention)?.0;
        // SAFETY: the header's rules.
        let slots = unsafe { array("slot_mapping", slot_mapping, tokens) }?;
        ensure!(
            padding_page >= HEEDFUL_NO_PAGE,
            "padding_page is {padding_page}, but must be a page or HEEDFUL_NO_PAGE"
        );
        let plan = match usize::try_from(padding_page) {
            Ok(page) => attention.plan_append_with_padding(slots, page),
            Err(_) => attention.plan_append(slots),
        };
        let (runtime, written) = (attention.runtime().clone(), Mutex::default());
        Ok(heedful_append_plan { plan: plan?, runtime, written })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_append_plan_destroy(plan: Option<Box<heedful_append_plan>>) {
    destroy(plan);
}

/// Replaces the slot mapping, keeping device addresses as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_append_plan_refill(
    plan: Option<&mut heedful_append_plan>,
    slot_mapping: *const i64,
    tokens: usize,
) -> heedful_status {
    guard(|| {
        // SAFETY: the header's rules.
        let slots = unsafe { array("slot_mapping", slot_mapping, tokens) }?;
        let heedful_append_plan { plan, written, .. } = given("plan", plan)?;
        plan.refill(slots).map(|()| *written = Mutex::default())
    })
}

/// Stores one layer's new keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_append_keys(
    plan: Option<&heedful_append_plan>,
    keys: *const heedful_append,
) -> heedful_status {
    // SAFETY: the header's rules.
    guard(|| unsafe { given("plan", plan)?.write(0, keys) })
}

/// Stores one layer's new values, unless that would overwrite the keys that the plan last stored.
/// Latent attention, whose V is a view of K, has no use for this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_append_values(
    plan: Option<&heedful_append_plan>,
    values: *const heedful_append,
) -> heedful_status {
    // SAFETY: the header's rules.
    guard(|| unsafe { given("plan", plan)?.write(1, values) })
}

/// Copies pages within a cache or its scales, in order, as a sequence that forks needs.
///
/// The first axis of `cache` is its pages. `copies` is `[count][2]`: a source and its target.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_copy_pages(
    runtime: Option<&heedful_runtime>,
    cache: *const heedful_tensor,
    copies: *const usize,
    count: usize,
) -> heedful_status {
    guard(|| {
        let device = given("runtime", runtime)?.runtime.device();
        // SAFETY: the header's rules. The cache is written, and is the call's only tensor.
        unsafe {
            let (copies, _) = array("copies", copies, count.saturating_mul(2))?.as_chunks();
            let copies = Vec::from_iter(copies.iter().map(|&[from, to]| (from, to)));
            copy_pages(device, Borrowed::new(("cache", cache), device)?.tensor_mut()?, &copies)
        }
    })
}
