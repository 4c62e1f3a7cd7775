use std::collections::HashSet;

use heedful::{DType, KvTypes};
use serde_json::{Value, json};

use super::{file::parse, *};

/// One decode of 4 heads over 2, of size 8, in f16 on 9 keys, with these changes.
pub fn with(changes: Value) -> Result<Workload> {
    let mut fields = json!({
        "name": "w", "q_heads": 4, "kv_heads": 2, "head_dim": 8, "dtype": "f16", "seqs": [[1, 9]]
    });
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    parse(&json!([fields]).to_string()).map(|mut list| list.remove(0))
}

#[test]
fn the_files_that_ship_are_valid() {
    assert_eq!(Workload::standard().len(), 13);
    assert_eq!(parse(include_str!("../../../workloads/irregular.json")).unwrap().len(), 14);
    assert!(parse(include_str!("../../../workloads/linear.json")).is_ok());
    for pairs in [
        include_str!("../../../workloads/sparse.json"),
        include_str!("../../../workloads/quantized.json"),
    ] {
        assert!(parse(pairs).unwrap().iter().any(|workload| workload.at_least.is_some()));
    }
}

#[test]
fn every_key_reaches_the_workload() {
    let workload = with(json!({
        "v_head_dim": 4.0, "kv_dtype": "f8e5m2", "page_size": 3, "layers": 2, "causal": true,
        "window_left": 5, "window_right": 6, "chunk": 7, "softcap": 30, "sinks": true,
        "alibi": true, "mask": true, "bias": true, "scale": 2,
    }));
    let spec = Spec::new(4, 2, 8, DType::F16).with_v_head_dim(4).with_kv_dtype(DType::F8E5M2);
    let spec = spec.paged(3).with_softcap().with_sinks().with_alibi().with_mask().with_bias();
    let mask = Mask::causal().with_window_left(5).with_window_right(6).with_chunk(7);
    let mut expected = AttentionWork::new(spec, mask, 2, &[[1, 9]]).unwrap();
    (expected.scale, expected.softcap) = (Some(2.0), Some(30.0));
    assert_eq!(workload.unwrap().work, Work::Attention(expected.into()));
}

#[test]
fn a_bad_value_is_named() {
    for (changes, named) in [
        (json!({"q_heads": "4"}), r#"q_heads is "4""#),
        (json!({"q_heads": 3}), "q_heads is 3"),
        (json!({"head_dim": null}), "missing field `head_dim`"),
        (json!({"dtype": "f8e4m3"}), "f8e4m3"),
        (json!({"kv_dtype": "bool"}), r#"kv_dtype: the type is "bool""#),
        (json!({"v_dtype": "u8"}), r#"v_dtype: the type is "u8""#),
        (json!({"kv_dtype": "q8_0"}), "head_dim is 8"),
        (json!({"latent": true, "v_head_dim": 9}), "V is 9 of f16 and K is 8 of f16"),
        (json!({"mask": {"block": 0}}), r#"mask is {"block":0}, but must be true, false or"#),
        (json!({"key_lists": {"cuont": 4}}), "unknown field `cuont`, expected one of `count`"),
        (json!({"key_lists": {"count": 1_u64 << 40}}), "1099511627776"),
        (json!({"key_ranges": {"first": 4}}), r#"key_ranges is {"first":4}, but"#),
        (json!({"key_ranges": {"window": 4, "spans": []}}), "just one of"),
        (json!({"key_ranges": {"parents": [0]}}), "parents[0] is 0"),
        (json!({"key_ranges": {"parents": [-1, 0]}}), "seqs[0] has 1 new tokens"),
        (json!({"key_ranges": [[[-1, 3]]]}), "key_ranges is [[[-1,3]]], but"),
        (json!({"key_ranges": []}), "key_ranges: there are 0 entries"),
        (json!({"shared_prefix": 4}), "give a page_size"),
        (json!({"shared_prefix": 4, "page_size": 3}), "a multiple of page_size"),
        (json!({"shared_prefix": 9, "page_size": 3}), "only 8 keys before"),
        (json!({"shared_prefix": 3, "page_size": 3, "by_hand": true, "chunk": 4}), "no window"),
        (json!({"by_hand": true}), "by_hand needs one"),
        (json!({"beside": "w"}), r#"beside is "w""#),
        (json!({"at_least": 1}), "it needs beside"),
        (json!({"window_left": -1}), "window_left is -1"),
        (json!({"chunk": 0}), "chunk is 0"),
        (json!({"page_size": 0}), "page_size is 0"),
        (json!({"layers": 0}), "layers is 0"),
        (json!({"softcap": 0}), "softcap is 0"),
        (json!({"ranges_per_query": 1}), "unknown field `ranges_per_query`"),
        (json!({"casual": true}), "unknown field `casual`"),
        (json!({"seqs": []}), "the length of seqs is 0"),
        (json!({"seqs": [[0, 4]]}), "the sum of new tokens in seqs is 0"),
        (json!({"seqs": [[1, 2], [3]]}), "seqs[1] is [3]"),
        (json!({"seqs": [[1, 1_u64 << 40]]}), "seqs[0][1], the keys, is 1099511627776"),
        (json!({"seqs": [[1, 1 << 24]], "layers": 4096}), "the size of the tensors"),
        (json!({"seqs": [[1 << 20, 1 << 20]]}), "the number of scores"),
    ] {
        let message = with(changes).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn any_change_to_the_work_changes_the_fingerprint_and_a_new_name_does_not() {
    let changes = [
        json!({}),
        json!({"softcap": 30}),
        json!({"softcap": 50}),
        json!({"layers": 2}),
        json!({"scale": 2}),
        json!({"sinks": true}),
        json!({"dtype": "bf16"}),
        json!({"page_size": 16}),
        json!({"invariant": true}),
        json!({"window_left": 0}),
        json!({"key_ranges": [[[0, 2]]]}),
        json!({"key_ranges": [[[1, 3]]]}),
        json!({"seqs": [[1, 9], [1, 4], [1, 4]]}),
        json!({"seqs": [[1, 9], [1, 5], [1, 3]]}),
    ];
    let prints = changes.map(|fields| with(fields).unwrap().fingerprint());
    assert_eq!(HashSet::<_>::from_iter(&prints).len(), prints.len());
    assert_eq!(with(json!({"name": "other"})).unwrap().fingerprint(), prints[0]);
    // Saved baselines hold this, so it may never change.
    assert_eq!(prints[0], "ac5d1eba590244d0");
}

#[test]
fn a_workload_keeps_its_spec_and_its_case_runs() {
    let spec = Spec::new(4, 2, 32, DType::F16).with_key_ranges(3).with_key_lists(4, 2).with_sinks();
    let spec = "i8/q4_0".parse::<KvTypes>().unwrap().apply(spec.with_bias().with_invariant());
    let work = AttentionWork::new(spec, Mask::causal(), 1, &[[3, 20], [1, 9]]).unwrap();
    let work = work.completed().unwrap();
    assert_eq!(work.spec(), spec);
    let case = work.case().unwrap().with_reference().unwrap();
    case.verify(&heedful::Runtime::cpu().unwrap()).unwrap();
}

#[test]
fn spans_see_both_ways_in_a_causal_workload() {
    let spans = json!({"causal": true, "key_ranges": {"spans": [[0, 4]]}, "seqs": [[4, 4]]});
    assert_eq!(
        with(spans).unwrap().operations(),
        with(json!({"seqs": [[4, 4]]})).unwrap().operations()
    );
}
