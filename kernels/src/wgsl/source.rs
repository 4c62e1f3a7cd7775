//! Turns a kernel key into WGSL: a prelude of constants, then the kernel's files.

use heedful_hal::{
    DeviceError,
    wgpu::{WgpuLimits, WgslSource},
};
use heedful_shaders::wgsl;

use super::{
    stage_key,
    tiling::{ATTEND_BINDINGS, Slices, WORD_THREADS, held_as_f16, no_tile_fits},
    work::token_capacity,
};
use crate::{DType, KernelKey, Role, Spec};

pub fn generate(key: &KernelKey, limits: &WgpuLimits) -> Result<WgslSource, DeviceError> {
    let mut prelude = Prelude::default();
    prelude.count("GRID_WIDTH", limits.grid_axis as usize);
    prelude.spec(&key.spec);
    let (name, files, inputs) = match key.role {
        _ if *key == stage_key() => ("stage", wgsl::STAGE, 2),
        Role::Prefill => ("prefill", wgsl::PREFILL, ATTEND_BINDINGS - 1),
        Role::Decode if limits.subgroups => {
            ("decode", wgsl::DECODE_WITH_SUBGROUPS, ATTEND_BINDINGS - 1)
        }
        Role::Decode => ("decode", wgsl::DECODE, ATTEND_BINDINGS - 1),
        Role::Reduce => ("reduce", wgsl::REDUCE, 4),
        Role::Merge => ("merge", wgsl::MERGE, 2),
        Role::AppendKeys | Role::AppendValues => ("append", wgsl::APPEND, 2),
    };
    if matches!(key.role, Role::Prefill | Role::Decode) {
        prelude.count("ROWS", key.tile.rows);
        prelude.count("KEYS", key.tile.keys);
        prelude.count("TOKEN_CAPACITY", token_capacity(key, limits));
    } else {
        prelude.count("THREADS", WORD_THREADS);
    }
    if key.role == Role::Prefill {
        prelude.workgroup_tiles(key, limits)?;
    }
    let source = WgslSource::new(name, prelude.0 + &files.join("\n"), inputs, 1);
    // SAFETY: every loop counts up to a constant, or to a length that is far below `u32::MAX`.
    // Each kernel fills the workgroup memory that it reads, as the notes at its barriers say.
    Ok(unsafe { source.trusted() })
}

#[derive(Default)]
struct Prelude(String);

impl Prelude {
    fn count(&mut self, name: &str, value: usize) {
        self.0 += &format!("const {name} = {value}u;\n");
    }

    fn switch(&mut self, name: &str, value: bool) {
        self.0 += &format!("const {name} = {value};\n");
    }

    fn dtype(&mut self, name: &str, dtype: DType) {
        self.0 += &format!("const {name} = {};\n", dtype.name().to_uppercase());
    }

    fn spec(&mut self, spec: &Spec) {
        self.count("Q_HEADS", spec.q_heads);
        self.count("GROUP", spec.group_size());
        self.count("K_DIM", spec.head_dim);
        self.count("V_DIM", spec.v_head_dim);
        self.count("PAGE_SIZE", spec.page_size.unwrap_or(1));
        self.dtype("Q_TYPE", spec.dtype);
        self.dtype("K_TYPE", spec.k_dtype);
        self.dtype("V_TYPE", spec.v_dtype);
        self.switch("PAGED", spec.page_size.is_some());
        self.switch("SOFTCAP", spec.softcap);
        self.switch("SINKS", spec.sinks);
        self.switch("ALIBI", spec.alibi);
        self.switch("MASK", spec.mask);
        self.switch("BIAS", spec.bias);
    }

    fn workgroup_tiles(&mut self, key: &KernelKey, limits: &WgpuLimits) -> Result<(), DeviceError> {
        let spec = &key.spec;
        let slices =
            Slices::fit(spec, key.tile, limits).ok_or_else(|| no_tile_fits(spec, limits))?;
        self.switch("RESIDENT", slices.q_is_resident);
        self.count("DEPTH_OCTS", slices.depth_octs);
        self.count("V_KEYS", slices.v_keys);
        let tiles = [("QueryQuad", &[spec.dtype][..]), ("KvQuad", &[spec.k_dtype, spec.v_dtype])];
        for (alias, dtypes) in tiles {
            let scalar = if held_as_f16(dtypes, limits) { "f16" } else { "f32" };
            self.0 += &format!("alias {alias} = vec4<{scalar}>;\n");
        }
        if limits.f16 {
            self.0.insert_str(0, "enable f16;\n");
        }
        Ok(())
    }
}
