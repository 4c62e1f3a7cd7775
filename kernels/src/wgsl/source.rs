//! Turns a kernel key into WGSL: a prelude of constants, then the kernel's files.

use heedful_hal::{
    DeviceError,
    wgpu::{Matrices, WgpuLimits, WgslSource},
};
use heedful_shaders::wgsl;

use super::{
    bindings::bindings,
    program::{repeats_key, stage_key, static_tokens, unstage_key},
    tiling::{
        ATTEND_BINDINGS, Slices, WORD_THREADS, decode_rows, held_as_f16, matrix_tile, no_tile_fits,
    },
};
use crate::{DType, KernelKey, KvFormat, Role, Spec};

pub fn generate(key: &KernelKey, limits: &WgpuLimits) -> Result<WgslSource, DeviceError> {
    let is_matrix = key.role == Role::Prefill && matrix_tile(&key.spec, limits) == Some(key.tile);
    let matrices = limits.matrices.filter(|_| is_matrix);
    let mut prelude = Prelude::new(limits);
    prelude.0.insert_str(0, &matrices.map(Matrices::prelude).unwrap_or_default());
    prelude.spec(&key.spec);
    let (name, files, inputs) = match key.role {
        _ if *key == stage_key() => ("stage", wgsl::STAGE, 3),
        _ if *key == unstage_key() => ("unstage", wgsl::UNSTAGE, 1),
        _ if *key == repeats_key() => ("repeats", wgsl::REPEATS, 0),
        Role::Prefill if is_matrix => ("matrix prefill", wgsl::MATRIX_PREFILL, ATTEND_BINDINGS - 1),
        Role::Prefill => ("prefill", wgsl::PREFILL, ATTEND_BINDINGS - 1),
        Role::Decode if limits.subgroups => {
            ("decode", wgsl::DECODE_WITH_SUBGROUPS, ATTEND_BINDINGS - 1)
        }
        Role::Decode => ("decode", wgsl::DECODE, ATTEND_BINDINGS - 1),
        Role::Reduce => ("reduce", wgsl::REDUCE, 4),
        Role::Merge => ("merge", wgsl::MERGE, 2),
        _ => match key.spec.k_format {
            KvFormat::Elements => ("append", wgsl::APPEND, 3),
            _ => {
                prelude.quantizing(&key.spec);
                ("quantize", wgsl::QUANTIZE, 3)
            }
        },
    };
    match key.role {
        Role::Prefill if is_matrix => prelude.attention(key, key.tile.rows, limits),
        Role::Prefill => {
            prelude.attention(key, key.tile.rows, limits);
            prelude.workgroup_tiles(key, limits)?;
        }
        Role::Decode => prelude.attention(key, decode_rows(&key.spec, key.tile, limits), limits),
        _ => prelude.count("THREADS", WORD_THREADS),
    }
    let mut source = WgslSource::new(name, prelude.before(files), inputs, 1);
    // Only wgpu compiles the matrix kernel, so its text has no use for the standard's directive.
    if key.role == Role::Decode && limits.subgroups {
        source = source.with_subgroups();
    }
    // SAFETY: every loop halves a range, or counts up to a length that is far below `i32::MAX`.
    // Each kernel fills the workgroup memory that it reads, as the notes at its barriers say.
    Ok(unsafe { source.trusted() })
}

/// How many scales a head of `dim` values has, if it has any.
pub fn groups(format: KvFormat, dim: usize) -> Option<usize> {
    match format {
        KvFormat::Elements => None,
        KvFormat::Scaled { groups } => Some(groups),
        _ => Some(dim / KvFormat::BLOCK_LEN),
    }
}

pub struct Prelude(String);

impl Prelude {
    pub fn new(limits: &WgpuLimits) -> Self {
        let mut prelude = Self(String::new());
        prelude.count("GRID_WIDTH", limits.grid_axis as usize);
        prelude
    }

    /// The whole source.
    pub fn before(self, files: &[&str]) -> String {
        self.0 + &files.join("\n")
    }

    pub fn float(&mut self, name: &str, value: f32) {
        self.0 += &format!("const {name} = {value:e}f;\n");
    }

    pub fn count(&mut self, name: &str, value: usize) {
        self.0 += &format!("const {name} = {value}u;\n");
    }

    pub fn switch(&mut self, name: &str, value: bool) {
        self.0 += &format!("const {name} = {value};\n");
    }

    pub fn dtype(&mut self, name: &str, dtype: DType) {
        self.0 += &format!("const {name} = {};\n", dtype.name().to_uppercase());
    }

    fn spec(&mut self, spec: &Spec) {
        self.count("Q_HEADS", spec.q_heads);
        self.count("GROUP", spec.group_size());
        self.count("K_DIM", spec.head_dim);
        self.count("V_DIM", spec.v_head_dim);
        self.dtype("Q_TYPE", spec.dtype);
        self.dtype("K_TYPE", spec.k_dtype);
        self.dtype("V_TYPE", spec.v_dtype);
        self.switch("SINKS", spec.sinks);
        self.switch("ALIBI", spec.alibi);
    }

    /// Needs `formats.wgsl`.
    fn formats(&mut self, spec: &Spec) {
        let stored = [("K", spec.k_format, spec.head_dim), ("V", spec.v_format, spec.v_head_dim)];
        for (tensor, format, dim) in stored {
            let name = match format {
                KvFormat::Elements => "ELEMENTS".into(),
                KvFormat::Scaled { .. } => "SCALED".into(),
                blocks => format!("{blocks:?}"),
            };
            self.0 += &format!("const {tensor}_FORMAT = {name};\n");
            self.count(&format!("{tensor}_GROUPS"), groups(format, dim).unwrap_or(1));
        }
    }

    fn quantizing(&mut self, spec: &Spec) {
        self.formats(spec);
        self.count("K_STORED_LEN", spec.k_format.stored_len(spec.head_dim));
        self.count("K_LARGEST_BITS", spec.k_dtype.largest().to_bits() as usize);
    }

    fn attention(&mut self, key: &KernelKey, rows: usize, limits: &WgpuLimits) {
        let spec = &key.spec;
        self.formats(spec);
        self.count("ROWS", rows);
        self.count("KEYS", key.tile.keys);
        self.count("TOKEN_CAPACITY", static_tokens(key, limits).unwrap_or(0));
        self.count("PAGE_SIZE", spec.page_size.unwrap_or(0));
        self.count("INDEX_BLOCK", spec.key_lists.map_or(1, |lists| lists.index_block));
        let digits = bindings(spec).map(|binding| binding.unwrap_or(0));
        self.count("BINDINGS", digits.iter().rfold(0, |number, digit| number << 3 | digit));
        self.switch("UNPACKS_EXACTLY", limits.unpacks_subnormals);
        self.switch("SOFTCAP", spec.softcap);
        self.switch("MASK", spec.mask);
        self.switch("BIAS", spec.bias);
        self.switch("RANGES", spec.key_ranges.is_some());
        self.switch("LISTED", spec.key_lists.is_some());
    }

    fn workgroup_tiles(&mut self, key: &KernelKey, limits: &WgpuLimits) -> Result<(), DeviceError> {
        let spec = &key.spec;
        let slices =
            Slices::fit(spec, key.tile, limits).ok_or_else(|| no_tile_fits(spec, limits))?;
        self.switch("RESIDENT", slices.q_is_resident);
        self.count("DEPTH_OCTS", slices.depth_octs);
        self.count("V_KEYS", slices.v_keys);
        for (alias, is_f16) in ["QueryQuad", "KvQuad"].into_iter().zip(held_as_f16(spec, limits)) {
            let scalar = if is_f16 { "f16" } else { "f32" };
            self.0 += &format!("alias {alias} = vec4<{scalar}>;\n");
        }
        if limits.f16 {
            self.0.insert_str(0, "enable f16;\n");
        }
        Ok(())
    }
}
