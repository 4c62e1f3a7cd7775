//! Makes any ggml program compute its attention with Heedful, with no source and no rebuild.
//!
//! ggml's CPU back end calls a function for each node, on each of its threads, and finds it through
//! the dynamic loader. Under `LD_PRELOAD`, the loader finds ours first.
//!
//! ggml promises none of this. So the `host` is first checked, and must then pass a `proof` for
//! each of the `operators`. Whatever is not understood, or is too small to gain, goes to ggml's own
//! function, and the `report` says so. An error here is such a reason.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod engine;
mod host;
mod loader;
mod operators;
mod proof;
mod report;
mod site;
mod team;
mod tensor;

use operators::{Convolution, DeltaNet, FlashAttention};

/// Exports `$symbol`, which calls `$handler` with six registers of arguments and the return address.
/// That address tells which ggml is calling, and Rust has no other way to read it.
macro_rules! stand_in {
    ($symbol:ident => $handler:path) => {
        /// Stands in for ggml's function of this name.
        ///
        /// # Safety
        ///
        /// Only ggml may call it, as it would call its own.
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $symbol() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push qword ptr [rsp]",
                ".cfi_adjust_cfa_offset 8",
                "call {}",
                "pop rcx",
                ".cfi_adjust_cfa_offset -8",
                "ret",
                ".cfi_endproc",
                sym $handler,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("mov x6, x30", "b {}", sym $handler);
        }
    };
}

stand_in!(ggml_compute_forward_flash_attn_ext => site::serve::<FlashAttention>);
stand_in!(ggml_compute_forward_gated_delta_net => site::serve::<DeltaNet>);
stand_in!(ggml_compute_forward_ssm_conv => site::serve::<Convolution>);
stand_in!(ggml_compute_forward_soft_max => site::watch_softmax);
