//! A bad shape, index, length or option gets an error that names it, before anything is written.

use heedful::{
    AppendTensors, Attention, Batch, Bucket, DType, Error, Inputs, Mask, Outputs, Result, Runtime,
    Sequence, Spec, Tensor, TensorMut, f16, hal::ViewMut,
};

const UNTOUCHED: f32 = 7.0;
static ONES: [f32; 256] = [1.0; 256];

fn ones(shape: &[usize]) -> Tensor<'static> {
    Tensor::from_slice(&ONES[..shape.iter().product()], shape).unwrap()
}

/// A valid call, of which each test spoils one part.
struct Attempt {
    spec: Spec,
    batch: Batch,
    mask: Mask,
    bucket: Option<Bucket>,
    inputs: Inputs<'static>,
    out_shape: [usize; 3],
    out_strides: [usize; 3],
    lse_shape: [usize; 2],
}

impl Attempt {
    fn plain() -> Self {
        Self {
            spec: Spec::new(2, 1, 4, DType::F32),
            batch: Batch::packed([2, 1]),
            mask: Mask::causal(),
            bucket: None,
            inputs: Inputs::new(ones(&[3, 2, 4]), ones(&[3, 1, 4]), ones(&[3, 1, 4])),
            out_shape: [3, 2, 4],
            out_strides: [8, 4, 1],
            lse_shape: [3, 2],
        }
    }

    /// One sequence of five keys, in a cache of four pages of two.
    fn paged(pages: &[i64]) -> Self {
        let (mut batch, cache) = (Batch::new(), ones(&[4, 2, 1, 4]));
        batch.push_paged(Sequence::new(3, 5), pages.iter().copied());
        let inputs = Inputs::new(ones(&[3, 2, 4]), cache, cache);
        Self { spec: Self::plain().spec.paged(2), batch, inputs, ..Self::plain() }
    }

    fn run(&self, out: &mut [f32], lse: &mut [f32]) -> Result<()> {
        let attention = Attention::new(&Runtime::cpu()?, self.spec)?;
        let mut plan = match self.bucket {
            Some(bucket) => attention.plan_in(bucket, &self.batch, self.mask)?,
            None => attention.plan(&self.batch, self.mask)?,
        };
        let out = ViewMut::new(bytemuck::cast_slice_mut(out));
        let out = TensorMut::strided(out, DType::F32, &self.out_shape, &self.out_strides)?;
        let lse = &mut lse[..self.lse_shape.iter().product()];
        plan.run(self.inputs, Outputs::new(out).lse(TensorMut::from_slice(lse, &self.lse_shape)?))
    }
}

#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: Result<T>, wanted: &str) {
    let named = matches!(&result, Err(Error::Invalid(message)) if message.contains(wanted));
    assert!(named, "{result:?} lacks {wanted:?}");
}

#[track_caller]
fn assert_refused(calls: impl IntoIterator<Item = (Attempt, &'static str)>) {
    for (call, wanted) in calls {
        let (mut out, mut lse) = ([UNTOUCHED; 32], [UNTOUCHED; 32]);
        assert_names(call.run(&mut out, &mut lse), wanted);
        assert_eq!((out, lse), ([UNTOUCHED; 32], [UNTOUCHED; 32]), "{wanted}");
    }
}

#[test]
fn the_unspoilt_calls_run() {
    for call in [Attempt::plain(), Attempt::paged(&[3, 0, 1, -1])] {
        let mut out = [UNTOUCHED; 24];
        call.run(&mut out, &mut [UNTOUCHED; 6]).unwrap();
        assert!(out.iter().all(|value| (value - 1.0).abs() < 1e-6));
    }
}

#[test]
fn a_bad_spec_is_named() {
    let with = |spec| Attempt { spec, ..Attempt::plain() };
    let new = |q_heads, kv_heads, dim| with(Spec::new(q_heads, kv_heads, dim, DType::F32));
    let plain = Attempt::plain().spec;
    assert_refused([
        (new(0, 1, 4), "q_heads is 0"),
        (new(1025, 1, 4), "q_heads is 1025"),
        (new(2, 0, 4), "kv_heads is 0"),
        (new(3, 2, 4), "must be a multiple of kv_heads"),
        (new(2, 1, 1025), "head_dim is 1025"),
        (with(plain.with_v_head_dim(0)), "v_head_dim is 0"),
        (with(plain.paged(0)), "page_size is 0"),
        (with(Spec::new(2, 1, 4, DType::F8E4M3)), "q is f8e4m3"),
        (with(plain.with_kv_dtype(DType::Bool)), "k is bool"),
    ]);
}

#[test]
fn a_bad_batch_is_named() {
    let of = |sequences: &[Sequence]| Attempt {
        batch: sequences.iter().copied().collect(),
        ..Attempt::plain()
    };
    let one = Sequence::new(1, 1);
    let in_bucket = |bucket| Attempt { bucket: Some(bucket), ..Attempt::plain() };
    assert_refused([
        (of(&[Sequence::new(4, 3)]), "sequence 0 ends at token 4, but q has 3"),
        (of(&[one, Sequence::new(1, 3)]), "sequence 1 ends at token 4, but k has 3"),
        (of(&[one.queries_at(1, 0)]), "sequence 0 is in row 1, but q has 1 rows"),
        (of(&[one.keys_at(0, usize::MAX)]), "sequence 0's keys"),
        (of(&[one, one.queries_at(0, 0)]), "sequences 0 and 1 both have token 0"),
        (of(&[Sequence::new(1, usize::MAX)]), "seq_lens[0] is"),
        (of(&[Sequence::new(usize::MAX, 1), one]), "new tokens, but the limit is"),
        (of(&[one.q_offset(i64::MIN)]), "q_offsets[0] is"),
        (of(&[one.k_offset(i64::MAX)]), "k_offsets[0] is"),
        (Attempt { mask: Mask::sliding_window(0), ..Attempt::plain() }, "sliding_window is 0"),
        (Attempt { mask: Mask::full().with_chunk(0), ..Attempt::plain() }, "chunk is 0"),
        (in_bucket(Bucket::new(1, 3, 2, 3)), "but the bucket is (seqs 1"),
        (in_bucket(Bucket::new(usize::MAX, 3, 2, 3)), "the bucket's seqs is"),
    ]);
}

#[test]
fn a_bad_block_table_is_named() {
    assert_refused([
        (Attempt::paged(&[0, 4, 1]), "block_table[0][1] is 4, but the cache has 4 pages"),
        (Attempt::paged(&[0, 1, -1]), "block_table[0][2] is -1"),
        (Attempt::paged(&[1 << 32, 1, 2]), "block_table[0][0] is 4294967296"),
        (Attempt::paged(&[0, 1]), "block_table[0] has 2 entries"),
        (
            Attempt { batch: Attempt::paged(&[0]).batch, ..Attempt::plain() },
            "the spec has no page_size",
        ),
    ]);
}

#[test]
fn a_bad_tensor_is_named() {
    static HALVES: [f16; 12] = [f16::ONE; 12];
    let with = |q, k, v| Attempt { inputs: Inputs::new(q, k, v), ..Attempt::plain() };
    let (q, kv) = (ones(&[3, 2, 4]), ones(&[3, 1, 4]));
    assert_refused([
        (with(ones(&[3, 4, 2]), kv, kv), "q has shape [3, 4, 2]"),
        (with(ones(&[3, 4, 2]).transpose(1, 2).unwrap(), kv, kv), "q's last axis has stride 2"),
        (with(q, ones(&[3, 2, 4]), kv), "k has shape [3, 2, 4]"),
        (with(q, kv, ones(&[2, 1, 4])), "v has shape [2, 1, 4]"),
        (with(q, Tensor::from_slice(&HALVES, &[3, 1, 4]).unwrap(), kv), "k is f16"),
        (
            Attempt { inputs: Attempt::plain().inputs, ..Attempt::paged(&[0, 1, 2]) },
            "k_cache has shape",
        ),
        (Attempt { out_shape: [2, 2, 4], ..Attempt::plain() }, "out has shape [2, 2, 4]"),
        (Attempt { out_strides: [4, 4, 1], ..Attempt::plain() }, "must not overlap"),
        (Attempt { out_strides: [16, 4, 1], ..Attempt::plain() }, "but its memory has 128"),
        (Attempt { lse_shape: [2, 3], ..Attempt::plain() }, "lse has shape [2, 3]"),
    ]);
}

#[test]
fn a_bad_option_is_named_and_none_is_ignored() {
    let Attempt { spec, inputs, .. } = Attempt::plain();
    let with = |spec, inputs| Attempt { spec, inputs, ..Attempt::plain() };
    assert_refused([
        (with(spec, inputs.scale(f32::NAN)), "scale is NaN"),
        (with(spec, inputs.kv_scales(1.0, f32::INFINITY)), "v_scale is inf"),
        (with(spec, inputs.softcap(30.0)), "softcap is given"),
        (with(spec.with_softcap(), inputs.softcap(0.0)), "softcap is 0"),
        (with(spec.with_sinks(), inputs), "Inputs::sinks is not given"),
        (with(spec.with_sinks(), inputs.sinks(ones(&[1]))), "sinks has shape [1]"),
        (with(spec.with_alibi(), inputs.alibi_slopes(ones(&[3]))), "alibi_slopes has shape [3]"),
        (with(spec.with_mask(), inputs.mask(ones(&[3, 1, 2]))), "mask is f32"),
        (with(spec.with_bias(), inputs.bias(ones(&[3, 1, 1]))), "keys >= 2"),
    ]);
}

#[test]
fn a_bad_append_is_named_and_leaves_the_cache_alone() {
    let attention = Attention::new(&Runtime::cpu().unwrap(), Attempt::paged(&[]).spec).unwrap();
    for (slots, scale, wanted) in [
        (&[0, 8][..], 1.0, "slot_mapping[1] is 8, but the cache has 8 slots"),
        (&[3, 3], 1.0, "slot_mapping[0] and slot_mapping[1] are both 3"),
        (&[0, i64::MAX], 1.0, "slot_mapping[1] is 9223372036854775807"),
        (&[0], 1.0, "there are 2 new tokens, but slot_mapping has 1"),
        (&[0, 1], 0.0, "k_scale is 0"),
    ] {
        let mut cache = [UNTOUCHED; 32];
        let view = TensorMut::from_slice(&mut cache, &[4, 2, 1, 4]).unwrap();
        let plan = attention.plan_append(slots);
        let keys = AppendTensors::new(ones(&[2, 1, 4]), view).scale(scale);
        assert_names(plan.and_then(|plan| plan.write(keys, None)), wanted);
        assert_eq!(cache, [UNTOUCHED; 32]);
    }
}

#[test]
fn a_bad_merge_is_named_and_writes_nothing() {
    let attention = Attention::new(&Runtime::cpu().unwrap(), Attempt::plain().spec).unwrap();
    for (tokens, lses, wanted) in [
        (4, [3, 3, 2], "lses has shape [3, 3, 2]"),
        (2, [2, 3, 2], "outs has 3 tokens, but the plan holds 2"),
    ] {
        let mut out = [UNTOUCHED; 24];
        let view = TensorMut::from_slice(&mut out, &[3, 2, 4]).unwrap();
        let plan = attention.plan_merge(tokens).unwrap();
        assert_names(plan.merge_states(ones(&[2, 3, 2, 4]), ones(&lses), view), wanted);
        assert_eq!(out, [UNTOUCHED; 24]);
    }
}
