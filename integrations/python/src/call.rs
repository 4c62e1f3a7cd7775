//! One layer's arrays and numbers, and the spec that they imply.

use heedful::{DType, Inputs, KvFormat, KvType, Spec, Tensor, dynamic::AnyMemory};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::{
    array::{Array, Element, Wanted},
    error::{Exception, Result, require},
    step::{Room, StepRecord},
};

pub type AnyInputs<'a> = Inputs<'a, AnyMemory>;
type GiveArray = for<'a> fn(AnyInputs<'a>, Tensor<'a, AnyMemory>) -> AnyInputs<'a>;
type GiveNumber = fn(AnyInputs<'_>, f32) -> AnyInputs<'_>;

/// The axes of a layer that a `Plan` runs.
const Q_AXES: &[&str] = &["tokens", "q_heads", "head_dim"];
const PACKED_AXES: &[&str] = &["keys", "kv_heads", "dim"];
const SCORE_AXES: &[&str] = &["tokens", "q_heads", "keys"];

/// What the arrays and numbers of Python's `Options` mean. Scales have the axes of their cache.
const ARRAYS: [(&str, Wanted, &[&str], GiveArray); 8] = [
    ("sinks", Wanted::Float32, &["q_heads"], |inputs, x| inputs.sinks(x)),
    ("alibi_slopes", Wanted::Float32, &["q_heads"], |inputs, x| inputs.alibi_slopes(x)),
    ("mask", Wanted::Bool, SCORE_AXES, |inputs, x| inputs.mask(x)),
    ("bias", Wanted::Float32, SCORE_AXES, |inputs, x| inputs.bias(x)),
    ("attn_mask", Wanted::BoolOrFloat32, SCORE_AXES, give_attn_mask),
    ("key_indices", Wanted::Int32, &["tokens", "kv_heads", "entries"], |i, x| i.key_indices(x)),
    ("k_scales", Wanted::Float32, &[], |inputs, x| inputs.k_scales(x)),
    ("v_scales", Wanted::Float32, &[], |inputs, x| inputs.v_scales(x)),
];
const NUMBERS: [(&str, GiveNumber); 4] = [
    ("scale", |inputs, x| inputs.scale(x)),
    ("softcap", |inputs, x| inputs.softcap(x)),
    ("k_scale", |inputs, x| inputs.k_scale(x)),
    ("v_scale", |inputs, x| inputs.v_scale(x)),
];

fn give_attn_mask<'a>(inputs: AnyInputs<'a>, mask: Tensor<'a, AnyMemory>) -> AnyInputs<'a> {
    if mask.dtype() == DType::Bool { inputs.mask(mask) } else { inputs.bias(mask) }
}

/// A layer's inputs, which can be used without the GIL.
pub struct LayerInputs {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    /// Whether arrays of four axes have heads before tokens.
    pub heads_first: bool,
    pub index_block: usize,
    /// The blocks that K and V hold, if they do.
    pub formats: [Option<KvFormat>; 2],
    /// The options that are given, each with its index in its table.
    arrays: Vec<(usize, Array)>,
    numbers: SmallVec<[(usize, f32); 4]>,
}

impl LayerInputs {
    pub fn new(q: Array, k: Array, v: Array) -> Self {
        let (formats, arrays, numbers) = Default::default();
        Self { q, k, v, heads_first: false, index_block: 1, formats, arrays, numbers }
    }

    pub fn read(names: [&'static str; 3], [q, k, v]: [&Bound<'_, PyAny>; 3]) -> Result<Self> {
        let q = Array::read(names[0], q, Wanted::AsItIs)?;
        let k = Array::read(names[1], k, Wanted::AsItIs)?.on(q.device)?;
        let v = Array::read(names[2], v, Wanted::AsItIs)?.on(q.device)?;
        Ok(Self::new(q, k, v))
    }

    /// Takes an option from Python.
    pub fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> Result<()> {
        if let Some(&(name, wanted, ..)) = ARRAYS.iter().find(|option| option.0 == name) {
            self.set_array(Array::read(name, value, wanted)?.on(self.q.device)?);
            return Ok(());
        }
        match name {
            "heads_first" => self.heads_first = value.is_truthy()?,
            "k_format" => self.formats[0] = store_as(&mut self.k, name, field(name, value)?)?,
            "v_format" => self.formats[1] = store_as(&mut self.v, name, field(name, value)?)?,
            "index_block" => {
                let keys: i64 = field(name, value)?;
                require!(keys > 0, "index_block is {keys}, but must be at least 1");
                self.index_block = keys as usize;
            }
            _ => self.set_number(name, field(name, value)?),
        }
        Ok(())
    }

    /// Takes the option that the array is named for.
    pub fn set_array(&mut self, array: Array) {
        let index = ARRAYS.iter().position(|option| option.0 == array.name);
        self.arrays.push((index.expect("the package names only known options"), array));
    }

    pub fn set_number(&mut self, name: &str, value: f32) {
        let index = NUMBERS.iter().position(|option| option.0 == name);
        self.numbers.push((index.expect("the package names only known options"), value));
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        [&self.q, &self.k, &self.v].into_iter().chain(self.arrays.iter().map(|(_, array)| array))
    }

    pub fn numbers(&self) -> impl Iterator<Item = (&'static str, f32)> {
        self.numbers.iter().map(|&(index, value)| (NUMBERS[index].0, value))
    }

    /// Refuses arrays that lack the axes of a packed or paged step.
    pub fn check_axes(&self, is_paged: bool) -> Result<()> {
        let kv_axes = if is_paged { cache_axes(self.heads_first) } else { PACKED_AXES };
        self.q.check_axes(Q_AXES)?;
        [&self.k, &self.v].into_iter().try_for_each(|array| array.check_axes(kv_axes))?;
        self.arrays.iter().try_for_each(|(index, array)| match ARRAYS[*index].2 {
            [] => array.check_axes(&[&kv_axes[..kv_axes.len() - 1], &["groups"]].concat()),
            axes => array.check_axes(axes),
        })
    }

    /// Reads the arrays as `[batch, heads, tokens, dim]`, and gives the batch, tokens and keys.
    ///
    /// It is `None` unless they fit each other with no broadcasting, but for a mask's outer axes.
    pub fn as_rows(&mut self, enable_gqa: bool) -> Option<[usize; 3]> {
        let Self { q, k, v, arrays, .. } = self;
        let rank = q.shape.len();
        ((2..=4).contains(&rank) && k.shape.len() == rank && v.shape.len() == rank).then_some(())?;
        [&mut *q, &mut *k, &mut *v].into_iter().for_each(Array::pad_to_four_axes);
        let [batch, heads, tokens, dim] = *q.shape else { return None };
        let (kv_heads, keys) = (k.shape[1], k.shape[2]);
        let fits = *k.shape == [batch, kv_heads, keys, dim]
            && v.shape[..3] == k.shape[..3]
            && heads <= heedful::limits::MAX_HEADS
            && (heads == kv_heads || enable_gqa && heads.is_multiple_of(kv_heads));
        fits.then_some(())?;
        for (_, mask) in arrays.iter_mut().filter(|(index, _)| ARRAYS[*index].2 == SCORE_AXES) {
            (mask.shape.len() <= rank).then_some(())?;
            mask.pad_to_four_axes();
            let mut outer = mask.shape.iter().zip([batch, heads, tokens]);
            (mask.shape[3] == keys && outer.all(|(&own, all)| own == all || own == 1))
                .then_some(())?;
        }
        self.heads_first = true;
        Some([batch, tokens, keys])
    }

    /// Whether Q, K and V have one type, as PyTorch demands.
    pub fn has_one_type(&self) -> bool {
        self.k.element == self.q.element && self.v.element == self.q.element
    }

    /// How much of a step these arrays can hold.
    pub fn room(&self) -> Room {
        let scores = self.arrays.iter().filter(|(index, _)| ARRAYS[*index].2 == SCORE_AXES);
        let widths = scores.filter_map(|(_, array)| array.shape.last().copied());
        let seq_len = widths.min().unwrap_or(usize::MAX);
        Room { tokens: self.q.shape[0], k_rows: self.k.shape[0], seq_len }
    }

    /// The inputs, and the spec that takes just those in `step`.
    pub fn inputs(&self, step: &StepRecord) -> Result<(Spec, AnyInputs<'_>)> {
        check_bytes_are_named(&self.k, self.formats[0])?;
        check_bytes_are_named(&self.v, self.formats[1])?;
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|array| array.tensor(self.heads_first));
        let (q, k) = (q?, k?);
        let mut inputs = Inputs::new(q, k, v?);
        for (index, array) in &self.arrays {
            inputs = ARRAYS[*index].3(inputs, array.tensor(self.heads_first)?);
        }
        for &(index, value) in &self.numbers {
            inputs = NUMBERS[index].1(inputs, value);
        }
        if let Some(format) = self.formats[0] {
            inputs = inputs.k_format(format);
        }
        if let Some(format) = self.formats[1] {
            inputs = inputs.v_format(format);
        }
        if let keys @ 2.. = self.index_block {
            let has_lists = self.arrays().any(|array| array.name == "key_indices");
            require!(has_lists, "index_block is {keys}, but there are no key_indices");
            inputs = inputs.index_block(keys);
        }
        let page_size = step.block_table.is_some().then(|| k.shape()[1]);
        Ok((step.spec(Spec { page_size, ..inputs.spec()? }), inputs))
    }
}

pub fn cache_axes(heads_first: bool) -> &'static [&'static str] {
    match heads_first {
        false => &["pages", "page_size", "kv_heads", "dim"],
        true => &["pages", "kv_heads", "page_size", "dim"],
    }
}

/// A field of a call, with its name in any error.
pub fn field<'a, 'py, T: FromPyObject<'a, 'py>>(
    name: &str,
    value: &'a Bound<'py, PyAny>,
) -> Result<T> {
    let refuse = |error: PyErr| Exception::Type(format!("{name} cannot be {value:?}: {error}"));
    value.extract::<T>().map_err(|error| refuse(error.into()))
}

/// Heedful's names of a cache's type, and vLLM's for the 8-bit floats.
fn kv_type(argument: &str, name: &str) -> Result<KvType> {
    let unknown = |why| heedful::Error::Invalid(format!("{argument} is '{name}': {why}"));
    Ok(name.replace("fp8_", "f8").parse().map_err(unknown)?)
}

/// Gives K or V the type that `name` says it holds, and gives its blocks if it has any.
pub fn store_as(array: &mut Array, argument: &str, name: &str) -> Result<Option<KvFormat>> {
    let KvType { dtype, format } = kv_type(argument, name)?;
    let own = array.dtype()?;
    if own != dtype && (own != DType::U8 || dtype.size() > 1) {
        return Err(array.wrong_type(&format!("{dtype}, since {argument} is {name}")));
    }
    array.element = Element::Known(dtype);
    Ok(Some(format).filter(|format| format.block_bytes().is_some()))
}

pub fn check_bytes_are_named(stored: &Array, blocks: Option<KvFormat>) -> Result<()> {
    if stored.element == Element::Known(DType::U8) && blocks.is_none() {
        let (name, side) = (stored.name, &stored.name[..1]);
        return Err(Exception::Type(format!(
            "{name} is uint8, so {side}_format must say what it holds, such as 'q8_0' or 'fp8_e4m3'"
        )));
    }
    Ok(())
}

/// The bytes of a block of this cache type, if it has blocks.
#[pyfunction]
pub fn block_bytes(v_format: &str) -> Result<Option<usize>> {
    Ok(kv_type("v_format", v_format)?.format.block_bytes())
}
