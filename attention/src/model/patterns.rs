//! The ways in which families mix kinds of layer.

use super::{
    Layer, MAX_LAYERS,
    config::{Config, MAX_POSITIONS, Shape},
    fields::{Fields, whole},
};
use crate::{
    DType, Error, Mask, Result,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_HEADS},
    linear::{ConvSpec, DeltaSpec, Gate, check_spec},
};

/// A layer's attention, for each layer that has any.
pub(super) type Layers = Result<Vec<Layer>>;

/// The names of a layer that attends to all its keys, the older one last.
pub(super) const FULL: &[&str] = &["full_attention", "attention"];
/// The names of a layer that chooses its keys.
pub(super) const INDEXED: &[&str] =
    &["indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"];
/// The names of a layer that keeps a state in place of keys.
pub(super) const LINEAR: &[&str] = &["linear_attention", "mamba"];
pub(super) const SLIDING: &[&str] = &["sliding_attention"];

/// The mask of layers that see `keys` keys ending with their own, or in an encoder `keys` each way.
pub(super) fn sliding(full: Layer, keys: Option<usize>) -> Option<Mask> {
    keys.map(|keys| match full.mask.causal {
        true => Mask::sliding_window(keys),
        false => Mask::full().with_window_left(keys).with_window_right(keys),
    })
}

/// Whether layer `index` ends a run of `period` layers.
pub(super) fn ends_period(index: usize, period: usize) -> bool {
    (index + 1).is_multiple_of(period)
}

impl Config<'_> {
    /// For each entry of the list `name`, which of `kinds` it is one of the names of.
    pub fn layer_kinds(
        &self,
        name: &str,
        shape: Shape,
        kinds: &[&[&str]],
    ) -> Result<Option<Vec<usize>>> {
        let rule = Vec::from_iter(kinds.iter().map(|names| format!("{:?}", names[0]))).join(" or ");
        self.fields.per_layer(name, [shape.layers, self.draft_layers()?], rule, |entry| {
            kinds.iter().position(|names| entry.as_str().is_some_and(|name| names.contains(&name)))
        })
    }

    /// Layers that draft further tokens, which some lists go on to describe.
    pub fn draft_layers(&self) -> Result<usize> {
        let layers =
            self.fields.nullable_count("num_nextn_predict_layers", None, 0..=MAX_LAYERS)?;
        Ok(layers.unwrap_or(0))
    }

    /// Which layers are of the `other` kind and not full: those that `layer_types` names if it is
    /// present, and otherwise those that `is_other` picks.
    pub fn pick_layers(
        &self,
        shape: Shape,
        other: &[&str],
        is_other: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        Ok(match self.layer_kinds("layer_types", shape, &[FULL, other])? {
            Some(kinds) => kinds.into_iter().map(|kind| kind == 1).collect(),
            None => (0..shape.layers).map(is_other).collect(),
        })
    }

    /// Layers like `full`, of which [some](Self::pick_layers) have the `local` mask, if it is on.
    pub fn mixed_layers(
        &mut self,
        (shape, full): (Shape, Layer),
        (names, local): (&[&str], Option<Mask>),
        is_local: impl Fn(usize) -> bool,
    ) -> Layers {
        let is_local = self.pick_layers(shape, names, is_local)?;
        if local.is_none() && is_local.contains(&true) && self.fields.list("layer_types")?.is_some()
        {
            let (path, name) = (self.fields.path("layer_types"), names[0]);
            self.note(format!("{path} has {name}, but its size is off, so those layers are full"));
        }
        let layer = |is_local| local.filter(|_| is_local).map_or(full, |mask| full.with_mask(mask));
        Ok(is_local.into_iter().map(layer).collect())
    }

    /// [Mixed layers](Self::mixed_layers) whose local ones have a window of `keys`.
    pub fn sliding_layers(
        &mut self,
        decoder: (Shape, Layer),
        keys: Option<usize>,
        is_local: impl Fn(usize) -> bool,
    ) -> Layers {
        self.mixed_layers(decoder, (SLIDING, sliding(decoder.1, keys)), is_local)
    }

    /// The layers, if their windows are given as a list. As in Mistral's own code and in vLLM, the
    /// list repeats, and null is a full layer.
    pub fn listed_windows(&self, (shape, full): (Shape, Layer)) -> Result<Option<Vec<Layer>>> {
        const NAMES: [&str; 2] = ["interleaved_sliding_window", "sliding_window"];
        let is_list = |name: &&str| self.fields.iter().any(|it| it.0 == *name && it.1.is_array());
        let Some(name) = NAMES.into_iter().find(is_list) else { return Ok(None) };
        self.fields.get("sliding_window");
        let entries = self.fields.list(name)?.unwrap_or_default();
        let layer = |entry: &serde_json::Value| {
            let keys = whole(entry).filter(|keys| (1..=MAX_POSITIONS).contains(keys));
            sliding(full, keys).map(|mask| full.with_mask(mask)).or(entry.is_null().then_some(full))
        };
        let pattern =
            entries.iter().map(layer).collect::<Option<Vec<_>>>().filter(|it| !it.is_empty());
        let pattern =
            pattern.ok_or_else(|| self.fields.refuse(name, "a list of windows and nulls"))?;
        let layers = Vec::from_iter(pattern.into_iter().cycle().take(shape.layers));
        let slides = |index: usize| layers[index] != full;
        let listed = self.pick_layers(shape, SLIDING, slides)?;
        let agree = listed.into_iter().eq((0..shape.layers).map(slides));
        self.fields.require(agree, name, "layer_types has other layers slide")?;
        Ok(Some(layers))
    }

    /// Layers with the [listed windows](Self::listed_windows), or else
    /// [some](Self::sliding_layers) with the one `sliding_window`.
    pub fn windowed_layers(
        &mut self,
        decoder: (Shape, Layer),
        is_local: impl Fn(usize) -> bool,
    ) -> Layers {
        match self.listed_windows(decoder)? {
            Some(layers) => Ok(layers),
            None => self.sliding_layers(decoder, self.sliding_window()?, is_local),
        }
    }

    /// Leaves out the layers that have no softmax attention, with a note that they are `others`.
    pub fn attention_only(
        &mut self,
        layers: impl IntoIterator<Item = Option<Layer>>,
        others: &str,
    ) -> Layers {
        let layers = Vec::from_iter(layers);
        let (indices, kept): (Vec<_>, Vec<_>) =
            layers.iter().enumerate().filter_map(|(index, &layer)| Some((index, layer?))).unzip();
        let (all, left_out) = (layers.len(), layers.len() - kept.len());
        if kept.is_empty() {
            return Err(Error::Unsupported(format!(
                "no layer has softmax attention: all {all} are {others}"
            )));
        }
        if left_out > 0 && self.origin.delta.is_none() {
            self.note(format!("{left_out} of {all} layers are {others}, and are left out"));
        }
        self.origin.places = Some((indices, all));
        Ok(kept)
    }

    /// `full` for each layer that is not linear.
    pub fn hybrid_layers(&mut self, full: Layer, is_linear: Vec<bool>, others: &str) -> Layers {
        self.attention_only(is_linear.into_iter().map(|is| (!is).then_some(full)), others)
    }

    /// Says that the linear layers have the delta rule, with these `[k_heads, v_heads, k_dim, v_dim]`
    /// and this width of convolution. Sizes that Heedful lacks leave them out, with a note.
    pub fn delta_layers(&mut self, sizes: [usize; 4], width: usize, gate: Gate) -> Result<()> {
        let [k_heads, v_heads, k_dim, v_dim] = sizes;
        let rule = DeltaSpec::new(k_heads, v_heads, k_dim, v_dim, DType::F32);
        let rule = DeltaSpec { gate, normalize_qk: true, ..rule };
        let conv = ConvSpec::new(2 * k_heads * k_dim + v_heads * v_dim, width, DType::F32);
        let activation = self.fields.text("hidden_act")?.unwrap_or("silu");
        // Kimi K3's SiTU gates one input by another, so only its feed-forward layers can have it.
        let conv = ConvSpec { silu: matches!(activation, "silu" | "swish" | "situ"), ..conv };
        if !conv.silu {
            let path = self.fields.path("hidden_act");
            self.note(format!(
                "{path} is {activation:?}, so the caller applies it after the convolution"
            ));
        }
        match check_spec(&rule).and(check_spec(&conv)) {
            Ok(()) => self.origin.delta = Some((conv, rule)),
            Err(why) => self.note(format!("the delta rule cannot be served: {why}")),
        }
        Ok(())
    }

    /// Applies `per_layer_config`, in which transformers saves the sizes that vary.
    pub fn resize_layers(&self, layers: &mut [Layer]) -> Result<()> {
        let Some(all) = self.fields.nested("per_layer_config")? else { return Ok(()) };
        let count = layers.len();
        for (name, _) in all.iter() {
            let layer = name.parse().ok().and_then(|index: usize| layers.get_mut(index));
            let refusal = || format!("{} names none of the {count} layers", all.path(name));
            let layer = layer.ok_or_else(|| Error::Invalid(refusal()))?;
            if let Some(fields) = all.nested(name)? {
                *layer = resized(
                    *layer,
                    &fields,
                    ["num_attention_heads", "num_key_value_heads", "head_dim"],
                )?;
            }
        }
        Ok(())
    }
}

/// `layer` with the query heads, KV heads and head size that these fields give, where they do.
pub(super) fn resized(mut layer: Layer, fields: &Fields<'_>, names: [&str; 3]) -> Result<Layer> {
    let (spec, [heads, kv_heads, head_dim]) = (&mut layer.spec, names);
    spec.q_heads = fields.nullable_count(heads, None, 1..=MAX_HEADS)?.unwrap_or(spec.q_heads);
    spec.kv_heads = fields.nullable_count(kv_heads, None, 1..=MAX_HEADS)?.unwrap_or(spec.kv_heads);
    if let Some(size) = fields.nullable_count(head_dim, None, 1..=MAX_HEAD_DIM)? {
        (spec.head_dim, spec.v_head_dim) = (size, size);
    }
    ensure!(
        spec.q_heads.is_multiple_of(spec.kv_heads),
        "{} is {}, but must divide the layer's {} query heads",
        fields.path(kv_heads),
        spec.kv_heads,
        spec.q_heads
    );
    Ok(layer)
}
