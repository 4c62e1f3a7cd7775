//! Linear attention's rows of the report's table, and which of them a case exercises.

use heedful::{
    DType,
    linear::{ConvSpec, Gate, HeadMap},
};
use strum::VariantArray;

use super::{
    LinearCheck, LinearRecipe, LinearSpec, LinearStaging,
    spec::{CAUSAL_CONV, DELTA_RULE},
};

/// The row that every case of either operator has.
pub(crate) const ROW: &str = "linear attention";

/// Every row, in the table's order.
pub(crate) fn all_rows() -> Vec<String> {
    let spec = LinearSpec::Conv(ConvSpec::new(1, 1, DType::F32));
    let (lengths, continues, extremes, staging, check, seed) = Default::default();
    let any = LinearRecipe { spec, lengths, continues, extremes, staging, check, seed };
    any.table().into_iter().map(|(name, _)| name).collect()
}

pub(crate) fn staging_row(staging: LinearStaging) -> String {
    format!("linear: {staging}")
}

pub(crate) fn check_row(check: LinearCheck) -> String {
    format!("linear check: {check}")
}

impl LinearRecipe {
    /// The names of the rows that it has.
    pub fn rows(&self) -> Vec<String> {
        self.table().into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }

    fn table(&self) -> Vec<(String, bool)> {
        let (delta, conv, dtype) = match self.spec {
            LinearSpec::Delta(spec) => (Some(spec), None, spec.dtype),
            LinearSpec::Conv(spec) => (None, Some(spec), spec.dtype),
        };
        let heads = delta.filter(|spec| spec.v_heads > spec.k_heads).map(|spec| spec.head_map);
        let gate = delta.map(|spec| spec.gate);
        let any = |has: fn(usize) -> bool| self.lengths.iter().copied().any(has);
        let named = [
            (ROW, true),
            (DELTA_RULE, delta.is_some()),
            ("delta: no gate", gate == Some(Gate::None)),
            ("delta: gate for each head", gate == Some(Gate::Head)),
            ("delta: gate for each channel", gate == Some(Gate::Channel)),
            ("delta: no correction", delta.is_some_and(|spec| !spec.beta)),
            ("delta: normalized", delta.is_some_and(|spec| spec.normalize_qk)),
            ("delta: grouped heads", heads == Some(HeadMap::Grouped)),
            ("delta: tiled heads", heads == Some(HeadMap::Tiled)),
            ("delta: odd head size", delta.is_some_and(|spec| (spec.k_dim | spec.v_dim) % 2 == 1)),
            ("delta: head size 256", delta.is_some_and(|spec| spec.k_dim.max(spec.v_dim) == 256)),
            (CAUSAL_CONV, conv.is_some()),
            ("conv: bias", conv.is_some_and(|spec| spec.bias)),
            ("conv: no SiLU", conv.is_some_and(|spec| !spec.silu)),
            ("conv: width is not 4", conv.is_some_and(|spec| spec.width != 4)),
            ("linear: f32", dtype == DType::F32),
            ("linear: f16", dtype == DType::F16),
            ("linear: bf16", dtype == DType::BF16),
            ("linear: decode", any(|length| length == 1)),
            ("linear: prompt", any(|length| length > 1)),
            ("linear: over 256 tokens", any(|length| length > 256)),
            ("linear: empty sequence", any(|length| length == 0)),
            ("linear: dozens of sequences", self.lengths.len() >= 24),
            ("linear: extreme values", self.extremes),
        ];
        let stagings =
            LinearStaging::VARIANTS.iter().map(|it| (staging_row(*it), self.staging.contains(it)));
        let checks =
            LinearCheck::VARIANTS.iter().map(|&it| (check_row(it), self.check == Some(it)));
        named
            .into_iter()
            .map(|(name, has)| (name.into(), has))
            .chain(stagings)
            .chain(checks)
            .collect()
    }
}
