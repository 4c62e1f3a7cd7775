//! Case files survive a round trip, and a malformed one gets an error in the file's own terms.

use heedful::{DType, Feature, KvFormat, KvLayout, Mask, Result, Runtime, Spec};
use heedful_conformance::{AnyCase, Case, Check, Staging, strategies};
use proptest::{prelude::*, test_runner::RngSeed};

/// A file that is built tensor by tensor, with none of the writer's checks.
#[derive(Clone)]
struct File {
    tensors: Vec<(&'static str, &'static str, Vec<u64>, Vec<u8>)>,
    metadata: serde_json::Map<String, serde_json::Value>,
}

impl File {
    /// Two sequences of 2 and 1 new tokens, with 4 heads of 2.
    fn without_keys() -> Self {
        Self { tensors: Vec::new(), metadata: Default::default() }
            .zeros("q", "F32", &[3, 4, 2])
            .indices("query_start_loc", &[3], &[0, 2, 3])
            .indices("seq_lens", &[2], &[2, 5])
    }

    fn plain() -> Self {
        Self::without_keys().zeros("k", "F32", &[7, 2, 2]).zeros("v", "F32", &[7, 2, 2])
    }

    /// K has heads of 64 in blocks.
    fn quantized() -> Self {
        let file = Self::plain().zeros("q", "F32", &[3, 4, 64]).zeros("k", "U8", &[7, 2, 36]);
        file.set("k_format", "Q4_0")
    }

    fn paged() -> Self {
        Self::without_keys().caches(&[3, 4, 2, 2]).indices("block_table", &[2, 2], &[2, -1, 0, 1])
    }

    fn caches(self, shape: &[u64]) -> Self {
        self.zeros("k_cache", "F16", shape).zeros("v_cache", "F16", shape)
    }

    fn without(mut self, name: &str) -> Self {
        self.tensors.retain(|tensor| tensor.0 != name);
        self
    }

    fn with(self, name: &'static str, dtype: &'static str, shape: &[u64], bytes: Vec<u8>) -> Self {
        let mut file = self.without(name);
        file.tensors.push((name, dtype, shape.to_vec(), bytes));
        file
    }

    fn zeros(self, name: &'static str, dtype: &'static str, shape: &[u64]) -> Self {
        let bits: u64 = dtype.trim_start_matches(char::is_alphabetic).parse().unwrap_or(8);
        let bytes = shape.iter().fold(bits / 8, |bytes, &size| bytes.saturating_mul(size));
        self.with(name, dtype, shape, vec![0; bytes as usize])
    }

    fn indices(self, name: &'static str, shape: &[u64], values: &[i64]) -> Self {
        self.with(name, "I64", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn set(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (serde_json::json!({ "__metadata__": self.metadata }), vec![]);
        for (name, dtype, shape, bytes) in &self.tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] =
                serde_json::json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
            data.extend(bytes);
        }
        let header = header.to_string().into_bytes();
        [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
    }

    fn read(&self) -> Result<Case> {
        Case::from_reader(&self.bytes()[..])
    }
}

fn no_tokens() -> File {
    let file = File::paged().zeros("q", "F32", &[0, 4, 2]).indices("query_start_loc", &[1], &[0]);
    file.indices("seq_lens", &[0], &[]).indices("block_table", &[0, 1 << 40], &[])
}

#[track_caller]
fn assert_refused(cases: impl IntoIterator<Item = (File, &'static str)>) {
    for (file, wanted) in cases {
        let error = AnyCase::from_reader(&file.bytes()[..]).expect_err(wanted).to_string();
        assert!(error.contains(wanted), "{error:?} lacks {wanted:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_case_is_the_same_call_after_a_round_trip(
        recipe in strategies::specs_with(Feature::ALL).prop_flat_map(strategies::recipes),
    ) {
        let case = recipe.case()?;
        let read = Case::from_reader(&case.to_bytes()?[..])?;
        prop_assert_eq!((&read.staging, read.check), (&case.staging, case.check));
        prop_assert_eq!(read.mask, case.mask);
        // As text, NaN equals NaN.
        let expected = |case: &Case| format!("{:?}", case.expected_lse);
        prop_assert_eq!(expected(&read.clone().with_reference()?), expected(&read));
        let runtime = Runtime::cpu()?;
        prop_assert_eq!(read.run(&runtime)?, case.run(&runtime)?);
    }
}

#[test]
fn options_are_read_as_python_spells_them() {
    let file = File::paged().caches(&[3, 2, 4, 2]).set("kv_layout", "HND").set("format", "pt");
    let file = file.set("causal", "True").set("window_left", "3").set("window_right", "-1");
    let case = file.set("softcap", "0.0").set("scale", "1e-02").read().unwrap();
    assert_eq!((case.mask, case.softcap, case.scale), (Mask::sliding_window(4), None, Some(0.01)));
    assert_eq!(case.paged, Some(KvLayout::HeadMajor));
    assert_eq!(case.spec(), Ok(Spec::new(4, 2, 2, DType::F32).with_kv_dtype(DType::F16).paged(4)));
}

#[test]
fn indices_may_be_i32_and_expected_values_any_float() {
    let file = File::plain().with("seq_lens", "I32", &[2], vec![2, 0, 0, 0, 5, 0, 0, 0]);
    for dtype in ["F64", "F32", "F16", "BF16"] {
        let case = file.clone().zeros("expected_out", dtype, &[3, 4, 2]).read().unwrap();
        assert_eq!((case.sequences[1].seq_len, case.expected_out), (5, Some(vec![0.0; 24])));
    }
}

#[test]
fn sparse_inputs_are_read_and_an_index_beyond_i32_stays_out_of_range() {
    let file = File::plain().indices("key_ranges", &[3, 1, 2], &[0, 1, 9, 2, 3, i64::MAX]);
    let file = file.indices("key_indices", &[3, 1, 1], &[0, 1 << 32, 2]).set("index_block", "2");
    let case = file.set("invariant", "True").read().unwrap();
    let spec = Spec::new(4, 2, 2, DType::F32).with_key_ranges(1).with_key_lists(1, 2);
    assert_eq!(case.spec(), Ok(spec.with_invariant()));
    let lse: Vec<_> = case.reference().unwrap().lse.into_iter().step_by(4).collect();
    assert_eq!(lse, [0.0, f64::NEG_INFINITY, 0.0]);
}

#[test]
fn k_and_v_have_formats_of_their_own() {
    let file = File::quantized().zeros("v", "I8", &[7, 2, 6]).zeros("v_scales", "F32", &[1, 2, 3]);
    let spec = file.read().unwrap().spec().unwrap();
    assert_eq!((spec.k_format, spec.head_dim), (KvFormat::Q4_0, 64));
    assert_eq!((spec.v_format, spec.v_head_dim), (KvFormat::Scaled { groups: 3 }, 6));
}

#[test]
fn a_bad_range_or_list_is_named() {
    let plain = File::plain;
    let ranges = |bounds: &[i64]| plain().indices("key_ranges", &[3, 1, 2], bounds);
    assert_refused([
        (ranges(&[0, 1, 0, 1, 0, -4]), "key_ranges[2][0][1] is -4, but must be at least 0"),
        (ranges(&[0, 1, -(1 << 32), 1, 0, 1]), "key_ranges[1][0][0] is -"),
        (plain().zeros("key_ranges", "I32", &[3, 2]), "must be [tokens = 3, ranges, 2]"),
        (plain().zeros("key_ranges", "I32", &[2, 1, 2]), "key_ranges has shape [2, 1, 2]"),
        (plain().zeros("key_ranges", "F32", &[3, 1, 2]), "key_ranges is F32"),
        (no_tokens().zeros("key_ranges", "I32", &[0, 1 << 40, 2]), "1099511627776"),
        (plain().zeros("key_indices", "I32", &[3, 4, 1]), "kv_heads = 2 or 1"),
        (plain().set("index_block", "4"), "index_block is 4, but key_indices is not given"),
        (plain().set("index_block", "0"), "index_block is \"0\""),
        (plain().set("check", "cuts"), "check is cuts, but the case is not invariant"),
    ]);
}

#[test]
fn a_bad_format_or_scale_is_named() {
    let (plain, blocks) = (File::plain, File::quantized);
    let scaled =
        |shape: &[u64]| plain().zeros("v", "I8", &[7, 2, 6]).zeros("v_scales", "F32", shape);
    assert_refused([
        (plain().set("k_format", "q3_k"), "k_format is \"q3_k\", but must be one of q8_0, q4_0"),
        (plain().set("v_format", "q8_0"), "v is f32, but v_format q8_0 needs u8"),
        (plain().zeros("v", "U8", &[7, 2, 34]), "or u8 with a v_format such as q8_0"),
        (blocks().set("k_format", "q8_0"), "must hold whole q8_0 blocks of 34 bytes"),
        (
            blocks().zeros("q", "F32", &[3, 4, 48]),
            "its head_dim is 64, but must be q's, which is 48",
        ),
        (blocks().zeros("k_scales", "F32", &[7, 2, 1]), "k_scales is given, but k_format is q4_0"),
        (plain().zeros("k_scales", "F32", &[7, 2, 1]), "k is f32, but with k_scales must be i8"),
        (scaled(&[7, 2, 4]), "v_scales has 4 groups, but they must divide v_head_dim, which is 6"),
        (scaled(&[7, 2, 0]), "v_scales has 0 groups"),
        (scaled(&[6, 2, 1]), "v_scales has shape [6, 2, 1]"),
        (scaled(&[2, 1]), "v_scales has shape [2, 1]"),
    ]);
}

#[test]
fn a_file_that_release_0_1_wrote_opens_whole_and_passes() {
    let case = Case::from_reader(&include_bytes!("case-0.1.safetensors")[..]).unwrap();
    let spec = Spec::new(2, 1, 4, DType::F16).with_kv_dtype(DType::F8E4M3).paged(4);
    let spec = spec.with_softcap().with_sinks().with_alibi().with_mask().with_bias();
    assert_eq!(case.spec(), Ok(spec));
    assert_eq!(case.mask, Mask::causal().with_window_left(5).with_window_right(2).with_chunk(16));
    assert_eq!((case.paged, case.check), (Some(KvLayout::HeadMajor), Some(Check::Refill)));
    assert_eq!(case.staging, [Staging::PaddedLeft, Staging::Strided].into());
    assert_eq!((case.sequences[1].q_offset, case.sequences[1].k_offset), (Some(9), 3));
    assert!(case.scale.is_some() && case.k_scale != 1.0 && case.v_scale != 1.0);
    assert!(case.expected_out.is_some() && case.expected_lse.is_some());
    assert_eq!(case.verify(&Runtime::cpu().unwrap()), Ok(()));
}

#[test]
fn a_file_that_release_0_2_wrote_opens_whole_and_passes() {
    let case = Case::from_reader(&include_bytes!("case-0.2.safetensors")[..]).unwrap();
    let spec = Spec::new(2, 1, 32, DType::F16).paged(4).with_kv_dtype(DType::I8);
    let spec = spec.with_k_format(KvFormat::Q8_0).with_v_format(KvFormat::Scaled { groups: 2 });
    assert_eq!(case.spec(), Ok(spec.with_key_ranges(2).with_key_lists(3, 2).with_invariant()));
    assert!(case.check == Some(Check::Cuts) && case.expected_out.is_some());
    assert_eq!(case.verify(&Runtime::cpu().unwrap()), Ok(()));
}

#[test]
fn a_bad_option_is_named() {
    let set = |key, value: &str| File::plain().set(key, value);
    assert_refused([
        (set("casual", "true"), "the metadata key \"casual\" is unknown"),
        (set("causal", "yes"), "causal is \"yes\", but must be true or false"),
        (File::plain().set("causal", true), "causal is true, but metadata must be strings"),
        (set("window_left", "-2"), "window_left is \"-2\""),
        (set("window_right", "1.5"), "window_right is \"1.5\""),
        (set("chunk", "0"), "chunk is \"0\""),
        (set("scale", "nan"), "scale is \"nan\""),
        (set("k_scale", "1e39"), "k_scale is \"1e39\""),
        (set("softcap", "-1"), "softcap is -1"),
        (set("softcap", "1e-60"), "softcap is \"1e-60\""),
        (set("kv_layout", "DHN"), "kv_layout is \"DHN\""),
        (set("kv_layout", "HND"), "k and v are not paged"),
        (set("staging", "fused,bent"), "staging is \"bent\""),
        (set("check", "append"), "check is append, but the case is not paged"),
        (set("format_version", "2").zeros("new", "F32", &[1]), "format_version is \"2\""),
    ]);
}

#[test]
fn a_bad_tensor_is_named() {
    let (plain, paged) = (File::plain, File::paged);
    assert_refused([
        (plain().zeros("sink", "F32", &[4]), "the tensor \"sink\" is unknown"),
        (plain().without("v"), "the tensor v is missing"),
        (paged().without("block_table"), "the tensor block_table is missing"),
        (paged().zeros("k", "F32", &[7, 2, 2]), "both k and k_cache"),
        (plain().zeros("q", "F64", &[3, 4, 2]), "q is F64, but must be F32 or F16 or BF16"),
        (plain().zeros("q", "F33", &[3, 4, 2]), "q: unknown variant `F33`"),
        (plain().zeros("q", "F32", &[3, 8]), "q has shape [3, 8]"),
        (plain().zeros("q", "F32", &[3, 3, 2]), "q has 3 heads and k has 2"),
        (plain().zeros("q", "F32", &[3, 4, 1025]), "is 1025, but must be from 1 to 1024"),
        (plain().zeros("k", "F32", &[7, 2, 3]), "k has shape [7, 2, 3]"),
        (plain().zeros("v", "F32", &[6, 2, 2]), "v has shape [6, 2, 2]"),
        (plain().zeros("v", "F32", &[]), "v has shape []"),
        (paged().caches(&[3, 0, 2, 2]), "k_cache has shape [3, 0, 2, 2]: page_size is 0"),
        (plain().zeros("seq_lens", "F32", &[2]), "seq_lens is F32, but must be I32 or I64"),
        (plain().zeros("sinks", "F32", &[2]), "sinks has shape [2], but must be [q_heads = 4]"),
        (plain().zeros("alibi_slopes", "F16", &[4]), "alibi_slopes is F16"),
        (plain().zeros("mask", "U8", &[3, 1, 5]), "mask is U8, but must be BOOL"),
        (plain().zeros("mask", "BOOL", &[3, 1, 4]), "keys >= 5"),
        (plain().zeros("bias", "F32", &[3, 2, 5]), "bias has shape [3, 2, 5]"),
        (plain().zeros("expected_out", "F32", &[3, 2, 4]), "expected_out has shape [3, 2, 4]"),
        (plain().zeros("expected_lse", "I32", &[3, 4]), "expected_lse is I32"),
        (plain().with("q", "F32", &[3, 4, 2], vec![0; 8]), "q is F32 of shape [3, 4, 2]"),
    ]);
}

#[test]
fn a_bad_index_is_named() {
    let starts = |values: &[i64]| File::plain().indices("query_start_loc", &[3], values);
    let lens = |file: File, values: &[i64]| file.indices("seq_lens", &[2], values);
    let table = |values: &[i64]| File::paged().indices("block_table", &[2, 2], values);
    assert_refused([
        (starts(&[1, 2, 3]), "query_start_loc[0] is 1"),
        (starts(&[0, 4, 3]), "query_start_loc[2] is 3"),
        (starts(&[0, i64::MIN, i64::MAX]), "query_start_loc[1] is -9223372036854775808"),
        (starts(&[0, 2, 4]), "query_start_loc ends at 4, but q has 3 tokens"),
        (File::plain().indices("query_start_loc", &[0], &[]), "query_start_loc has shape [0]"),
        (lens(File::plain(), &[-1, 8]), "seq_lens[0] is -1"),
        (lens(File::plain(), &[2, 4]), "seq_lens sums to 6, but k has 7 keys"),
        (lens(File::plain(), &[2, i64::MAX]), "seq_lens[1] is 9223372036854775807"),
        (lens(File::paged(), &[2, 9]), "seq_lens[1] is 9, but block_table has room for 2 pages"),
        (table(&[2, 0, 0, 3]), "block_table[1][1] is 3, but the cache has 3 pages"),
        (table(&[-1, 0, 0, 1]), "block_table[0][0] is -1"),
        (table(&[1 << 32, 0, 0, 1]), "block_table[0][0] is 4294967296"),
        (File::plain().indices("k_offsets", &[2], &[0, i64::MIN]), "k_offsets[1] is"),
        (File::plain().indices("q_offsets", &[1], &[0]), "q_offsets has shape [1]"),
    ]);
}

#[test]
fn absurd_sizes_in_empty_tensors_are_refused_without_allocating() {
    let huge = 1 << 40;
    assert_refused([
        (File::plain().zeros("q", "F32", &[huge, 0, 2]), "q_heads is 0"),
        (File::plain().zeros("q", "F32", &[0, huge, 2]), "q_heads is 1099511627776"),
        (File::plain().zeros("q", "F32", &[0, huge, huge]), "q: shape"),
        (File::plain().zeros("v", "F32", &[7, 2, 0]), "v_head_dim is 0"),
        (File::paged().caches(&[0, huge, 2, 2]), "page_size is 1099511627776"),
        (File::paged().indices("block_table", &[huge, 0], &[]), "block_table has shape"),
        (File::paged().indices("seq_lens", &[huge, 0], &[]), "seq_lens has shape"),
        (no_tokens().caches(&[0, 1 << 24, 4, 2]).set("check", "page-order"), "the limits are"),
        (File::plain().zeros("bias", "F32", &[huge, 4, 0]), "bias has shape"),
    ]);
}

#[test]
fn a_file_that_is_cut_anywhere_or_runs_on_is_refused() {
    let bytes = File::paged().bytes();
    assert!(Case::from_reader(&bytes[..]).is_ok());
    assert!((0..bytes.len()).all(|len| Case::from_reader(&bytes[..len]).is_err()));
    assert!(Case::from_reader(std::io::Read::chain(&bytes[..], std::io::repeat(0))).is_err());
    assert!(Case::from_reader(std::io::repeat(0xFF)).is_err());
}

#[test]
fn an_empty_batch_runs() {
    let case = no_tokens().zeros("bias", "F32", &[0, 1, 1 << 40]).read().unwrap();
    assert_eq!(case.run(&Runtime::cpu().unwrap()).unwrap().out.shape(), [0, 4, 2]);
}

#[test]
fn a_malformed_case_of_linear_attention_is_refused_in_the_files_own_terms() {
    let starts = || File::without_keys().without("seq_lens");
    let delta = starts()
        .zeros("k", "F32", &[3, 4, 2])
        .zeros("v", "F32", &[3, 8, 5])
        .set("operation", "delta_rule");
    let conv = starts()
        .without("q")
        .zeros("x", "F16", &[3, 6])
        .zeros("weight", "F16", &[6, 4])
        .set("operation", " Causal_Conv");
    for file in [&delta, &conv] {
        AnyCase::from_reader(&file.bytes()[..]).unwrap().verify(&Runtime::cpu().unwrap()).unwrap();
    }
    let (delta, conv) = (|| delta.clone(), || conv.clone());
    let no_tokens = |file: File, name| file.zeros(name, "F32", &[0, 1024, 256]);
    let vast = ["q", "k", "v"].into_iter().fold(delta(), no_tokens);
    assert_refused([
        (delta().set("operation", "mamba"), r#"operation is "mamba", but must be"#),
        (delta().set("causal", "true"), r#"the metadata key "causal" is unknown"#),
        (delta().set("normalize_qk", "yes"), "must be true or false"),
        (delta().zeros("sinks", "F32", &[4]), r#"the tensor "sinks" is unknown"#),
        (delta().without("v"), "the tensor v is missing"),
        (delta().zeros("k", "F16", &[3, 4, 2]), "k is f16, but must be f32"),
        (delta().zeros("v", "F32", &[3, 6, 5]), "v_heads is 6, but must be a multiple"),
        (
            delta().zeros("q", "F32", &[3, 8]),
            "q has shape [3, 8], but must be [tokens, k_heads, k_dim]",
        ),
        (delta().zeros("g", "F32", &[3, 8, 5]), "[tokens, v_heads, 1 or k_dim]"),
        (delta().with("g", "F32", &[3, 8, 1], 0.5f32.to_le_bytes().repeat(24)), "g holds 0.5"),
        (delta().zeros("state", "F32", &[2, 8, 5, 2]), "[seqs, v_heads, k_dim, v_dim]"),
        (delta().zeros("expected_state", "F32", &[1, 8, 2, 5]), "expected_state has shape"),
        (delta().indices("query_start_loc", &[0], &[]), "must be [seqs + 1]"),
        (delta().indices("query_start_loc", &[3], &[0, 4, 3]), "query_start_loc[2] is 3"),
        (delta().indices("query_start_loc", &[2], &[0, 9]), "query_start_loc ends at 9"),
        (vast.indices("query_start_loc", &[9], &[0; 9]), "the states have shape"),
        (conv().set("scale", "1"), r#"the metadata key "scale" is unknown"#),
        (conv().zeros("weight", "F16", &[4, 6]), "must be [channels, width]"),
        (conv().zeros("weight", "F16", &[6, 0]), "width is 0"),
    ]);
}
