//! The record of one call of attention, and the table of its options.

use heedful::{DType, Inputs, KvFormat, KvType, Tensor, dynamic::AnyMemory};
use pyo3::{prelude::*, types::PyDict};
use smallvec::SmallVec;

use self::Meaning::{Flag, Input, Number, Setting};
use crate::{
    array::{
        Array, Element,
        Wanted::{self, Bool, BoolOrFloat32, Float32, Int32},
    },
    error::{Exception, Result, require},
    step::{Room, Rows, key_ranges::Ranges},
};

pub type Object<'py> = Bound<'py, PyAny>;
pub type AnyInputs<'a> = Inputs<'a, AnyMemory>;
type GiveArray = for<'a> fn(AnyInputs<'a>, Tensor<'a, AnyMemory>) -> AnyInputs<'a>;
type GiveNumber = fn(AnyInputs<'_>, f32) -> AnyInputs<'_>;
/// The axes that an array has in a layer that a `Plan` runs.
type AxisNames = &'static [&'static str];

const Q_AXES: AxisNames = &["tokens", "q_heads", "head_dim"];
const PACKED_AXES: AxisNames = &["keys", "kv_heads", "dim"];
const SCORE_AXES: AxisNames = &["tokens", "q_heads", "keys"];
const LIST_AXES: AxisNames = &["tokens", "kv_heads", "entries"];
/// Scales have the axes of their cache.
const AS_STORED: AxisNames = &[];

#[derive(Clone, Copy)]
enum Meaning {
    Input(Wanted, AxisNames, GiveArray),
    Number(GiveNumber),
    Flag(fn(&mut CallRecord, bool)),
    Setting(fn(&mut CallRecord, &str, &Object<'_>) -> Result<()>),
}

/// What a call asks for, and then Python's `RowOptions` and `Options`.
static OPTIONS: [(&str, Meaning); 25] = [
    ("may_decline", Flag(|call, on| call.may_decline = on)),
    ("enable_gqa", Flag(|call, on| call.enable_gqa = on)),
    ("heads_first", Flag(|call, on| call.heads_first = on)),
    ("with_lse", Flag(|call, on| call.with_lse = on)),
    ("only_check", Flag(|call, on| call.only_check = on)),
    ("token_major", Flag(|call, on| call.token_major = Some(on))),
    ("causal_offset", Setting(|call, name, x| set(&mut call.rows.causal_offset, name, x))),
    ("window_left", Setting(|call, name, x| set(&mut call.rows.window_left, name, x))),
    ("window_right", Setting(|call, name, x| set(&mut call.rows.window_right, name, x))),
    ("key_ranges", Setting(|call, _, x| call.set_key_ranges(x))),
    ("attn_mask", Input(BoolOrFloat32, SCORE_AXES, give_attn_mask)),
    ("scale", Number(|inputs, x| inputs.scale(x))),
    ("softcap", Number(|inputs, x| inputs.softcap(x))),
    ("sinks", Input(Float32, &["q_heads"], |inputs, x| inputs.sinks(x))),
    ("alibi_slopes", Input(Float32, &["q_heads"], |inputs, x| inputs.alibi_slopes(x))),
    ("mask", Input(Bool, SCORE_AXES, |inputs, x| inputs.mask(x))),
    ("bias", Input(Float32, SCORE_AXES, |inputs, x| inputs.bias(x))),
    ("key_indices", Input(Int32, LIST_AXES, |inputs, x| inputs.key_indices(x))),
    ("index_block", Setting(|call, name, x| set(&mut call.index_block, name, x))),
    ("k_scale", Number(|inputs, x| inputs.k_scale(x))),
    ("v_scale", Number(|inputs, x| inputs.v_scale(x))),
    ("k_format", Setting(|call, name, x| store_as(&mut call.k, &mut call.formats[0], name, x))),
    ("v_format", Setting(|call, name, x| store_as(&mut call.v, &mut call.formats[1], name, x))),
    ("k_scales", Input(Float32, AS_STORED, |inputs, x| inputs.k_scales(x))),
    ("v_scales", Input(Float32, AS_STORED, |inputs, x| inputs.v_scales(x))),
];

fn option(name: &str) -> (&'static str, Meaning) {
    *OPTIONS.iter().find(|option| option.0 == name).expect("the package names only known options")
}

fn give_attn_mask<'a>(inputs: AnyInputs<'a>, mask: Tensor<'a, AnyMemory>) -> AnyInputs<'a> {
    if mask.dtype() == DType::Bool { inputs.mask(mask) } else { inputs.bias(mask) }
}

fn set<T: for<'py> FromPyObjectOwned<'py>>(
    place: &mut T,
    name: &str,
    x: &Object<'_>,
) -> Result<()> {
    field(name, x).map(|value| *place = value)
}

/// All that a call is given, by Python or by PyTorch's dispatcher. It can be used without the GIL.
pub struct CallRecord {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    /// Whether arrays of four axes have heads before tokens.
    pub heads_first: bool,
    pub index_block: i64,
    /// The blocks that K and V hold, if they do.
    pub formats: [Option<KvFormat>; 2],
    pub arrays: Vec<(Array, AxisNames, GiveArray)>,
    pub numbers: SmallVec<[(&'static str, f32, GiveNumber); 2]>,
    /// With no plan, each row of the batch is a sequence, which sees these keys.
    pub rows: Rows,
    pub enable_gqa: bool,
    /// Whether arrays that need broadcasting or casting first are the caller's to deal with.
    pub may_decline: bool,
    /// Whether the result is `[batch, tokens, heads, dim]`. If that is not said, it lies like Q.
    pub token_major: Option<bool>,
    pub with_lse: bool,
    pub only_check: bool,
}

impl CallRecord {
    pub fn new(q: Array, k: Array, v: Array) -> Self {
        Self {
            q,
            k,
            v,
            heads_first: false,
            index_block: 1,
            formats: [None; 2],
            arrays: Vec::new(),
            numbers: SmallVec::new(),
            rows: Rows::default(),
            enable_gqa: true,
            may_decline: false,
            token_major: None,
            with_lse: false,
            only_check: false,
        }
    }

    pub fn read(
        names: [&'static str; 3],
        [q, k, v]: [&Object<'_>; 3],
        options: &Bound<'_, PyDict>,
    ) -> Result<Self> {
        let read = |side: usize, object| Array::read(names[side], object, Wanted::AsItIs);
        let mut call = Self::new(read(0, q)?, read(1, k)?, read(2, v)?);
        for (name, value) in options.iter().filter(|(_, value)| !value.is_none()) {
            match option(name.extract()?) {
                (name, Input(wanted, axes, give)) => {
                    call.arrays.push((Array::read(name, &value, wanted)?, axes, give));
                }
                (name, Number(give)) => call.numbers.push((name, field(name, &value)?, give)),
                (_, Flag(set)) => set(&mut call, value.is_truthy()?),
                (name, Setting(set)) => set(&mut call, name, &value)?,
            }
        }
        call.arrays().try_for_each(|array| array.check_on(call.q.device))?;
        Ok(call)
    }

    /// Takes the option that the array is named for.
    pub fn set_array(&mut self, array: Array) {
        let (_, Input(_, axes, give)) = option(array.name) else { panic!("it is no array") };
        self.arrays.push((array, axes, give));
    }

    pub fn set_number(&mut self, name: &str, value: f32) {
        let (name, Number(give)) = option(name) else { panic!("it is no number") };
        self.numbers.push((name, value, give));
    }

    fn set_key_ranges(&mut self, ranges: &Object<'_>) -> Result<()> {
        Ranges::from_array(ranges, 4).map(|ranges| self.rows.key_ranges = Some(ranges))
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        [&self.q, &self.k, &self.v].into_iter().chain(self.arrays.iter().map(|option| &option.0))
    }

    /// Refuses arrays that lack the axes of a packed or paged step.
    pub fn check_axes(&self, is_paged: bool) -> Result<()> {
        let kv_axes = if is_paged { cache_axes(self.heads_first) } else { PACKED_AXES };
        self.q.check_axes(Q_AXES)?;
        [&self.k, &self.v].into_iter().try_for_each(|array| array.check_axes(kv_axes))?;
        self.arrays.iter().try_for_each(|(array, axes, _)| match *axes {
            AS_STORED => array.check_axes(&[&kv_axes[..kv_axes.len() - 1], &["groups"]].concat()),
            axes => array.check_axes(axes),
        })
    }

    /// Reads the arrays as `[batch, heads, tokens, dim]`, and gives the batch, tokens and keys.
    ///
    /// It is `None` unless they fit each other with no broadcasting, but for a mask's outer axes.
    pub fn as_rows(&mut self) -> Option<[usize; 3]> {
        let Self { q, k, v, arrays, enable_gqa, .. } = self;
        let rank = q.shape.len();
        ((2..=4).contains(&rank) && k.shape.len() == rank && v.shape.len() == rank).then_some(())?;
        [&mut *q, &mut *k, &mut *v].into_iter().for_each(Array::pad_to_four_axes);
        let [batch, heads, tokens, dim] = *q.shape else { return None };
        let (kv_heads, keys) = (k.shape[1], k.shape[2]);
        let fits = *k.shape == [batch, kv_heads, keys, dim]
            && v.shape[..3] == k.shape[..3]
            && heads <= heedful::limits::MAX_HEADS
            && (heads == kv_heads || *enable_gqa && heads.is_multiple_of(kv_heads));
        fits.then_some(())?;
        for (mask, ..) in arrays.iter_mut().filter(|option| option.1 == SCORE_AXES) {
            (mask.shape.len() <= rank).then_some(())?;
            mask.pad_to_four_axes();
            let mut outer = mask.shape.iter().zip([batch, heads, tokens]);
            (mask.shape[3] == keys && outer.all(|(&own, all)| own == all || own == 1))
                .then_some(())?;
        }
        self.heads_first = true;
        Some([batch, tokens, keys])
    }

    /// How much of a step these arrays can hold.
    pub fn room(&self) -> Room {
        let scores = self.arrays.iter().filter(|option| option.1 == SCORE_AXES);
        let widths = scores.filter_map(|(array, ..)| array.shape.last().copied());
        let seq_len = widths.min().unwrap_or(usize::MAX);
        Room { tokens: self.q.shape[0], k_rows: self.k.shape[0], seq_len }
    }

    pub fn inputs(&self) -> Result<AnyInputs<'_>> {
        let Self { q, k, v, formats: [k_format, v_format], .. } = self;
        check_bytes_are_named(k, *k_format)?;
        check_bytes_are_named(v, *v_format)?;
        let [q, k, v] = [q, k, v].map(|array| array.tensor(self.heads_first));
        let mut inputs = Inputs::new(q?, k?, v?);
        for (array, _, give) in &self.arrays {
            inputs = give(inputs, array.tensor(self.heads_first)?);
        }
        for &(_, value, give) in &self.numbers {
            inputs = give(inputs, value);
        }
        if let Some(format) = k_format {
            inputs = inputs.k_format(*format);
        }
        if let Some(format) = v_format {
            inputs = inputs.v_format(*format);
        }
        require!(
            self.index_block > 0,
            "index_block is {}, but must be at least 1",
            self.index_block
        );
        if let keys @ 2.. = self.index_block {
            let has_lists = self.arrays().any(|array| array.name == "key_indices");
            require!(has_lists, "index_block is {keys}, but there are no key_indices");
            inputs = inputs.index_block(keys as usize);
        }
        Ok(inputs)
    }
}

pub fn cache_axes(heads_first: bool) -> AxisNames {
    match heads_first {
        false => &["pages", "page_size", "kv_heads", "dim"],
        true => &["pages", "kv_heads", "page_size", "dim"],
    }
}

/// A field of a call, with its name in any error.
pub fn field<'a, 'py, T: FromPyObject<'a, 'py>>(name: &str, value: &'a Object<'py>) -> Result<T> {
    let refuse = |error: PyErr| Exception::Type(format!("{name} cannot be {value:?}: {error}"));
    value.extract::<T>().map_err(|error| refuse(error.into()))
}

/// Heedful's names of a cache's type, and vLLM's for the 8-bit floats.
fn kv_type(argument: &str, name: &str) -> Result<KvType> {
    let unknown = |why| heedful::Error::Invalid(format!("{argument} is '{name}': {why}"));
    Ok(name.replace("fp8_", "f8").parse().map_err(unknown)?)
}

/// Gives K or V the type that a format's name says it holds, and notes its blocks if it has any.
pub fn store_as(
    array: &mut Array,
    blocks: &mut Option<KvFormat>,
    argument: &str,
    name: &Object<'_>,
) -> Result<()> {
    let name: &str = field(argument, name)?;
    let KvType { dtype, format } = kv_type(argument, name)?;
    let own = array.dtype()?;
    if own != dtype && (own != DType::U8 || dtype.size() > 1) {
        return Err(array.wrong_type(&format!("{dtype}, since {argument} is {name}")));
    }
    array.element = Element::Known(dtype);
    *blocks = Some(format).filter(|format| format.block_bytes().is_some());
    Ok(())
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
