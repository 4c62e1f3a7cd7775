use heedful::{Cpu, Error, Runtime};
use serde_json::{Value, json};

use super::LoadedAttention;
use crate::speed::{
    LoadedWorkload,
    workload::{Work, tests::with},
};

fn step(mut fields: Value) -> LoadedAttention<Cpu> {
    let seqs = json!([[20, 33], [0, 5], [1, 70], [4, 2], [2, 0]]);
    let defaults = json!({"head_dim": 32, "dtype": "f32", "layers": 2, "seqs": seqs});
    for (key, value) in defaults.as_object().unwrap() {
        fields.as_object_mut().unwrap().entry(key).or_insert(value.clone());
    }
    let Work::Attention(work) = with(fields).unwrap().work else { panic!("not attention") };
    LoadedAttention::new(&Runtime::cpu().unwrap(), &work).unwrap()
}

fn assert_passes(fields: Value) {
    let mut step = step(fields.clone());
    step.run().unwrap();
    let checked = step.verify();
    assert!(checked.as_ref().is_ok_and(|it| it.max_error < 1e-4), "{fields}: {checked:?}");
}

#[test]
fn a_step_that_has_run_passes_with_any_features() {
    assert_passes(json!({}));
    assert_passes(json!({
        "softcap": 5, "sinks": true, "alibi": true, "mask": true, "bias": true, "causal": true,
        "v_head_dim": 5, "kv_dtype": "f8e4m3", "page_size": 3, "window_left": 8, "chunk": 16,
    }));
    assert_passes(json!({"mask": {"block": 8}, "bias": true, "alibi": true}));
    assert_passes(json!({"bias": {"block": 8}, "latent": true, "v_head_dim": 24}));
    for by_hand in [false, true] {
        assert_passes(json!({
            "shared_prefix": 32, "by_hand": by_hand, "page_size": 16, "causal": true,
            "seqs": [[1, 40], [3, 35], [1, 70]],
        }));
    }
}

#[test]
fn sparse_and_quantized_steps_pass() {
    let lists = json!({"count": 3, "index_block": 4, "per_kv_head": true});
    for fields in [
        json!({"key_ranges": {"first": 2, "window": 5}, "alibi": true, "invariant": true}),
        json!({"key_ranges": {"spans": [[15, 25]]}, "key_lists": {"count": 9}}),
        json!({"key_lists": lists, "causal": true, "page_size": 3}),
        json!({"kv_dtype": "q8_0/q4_0", "page_size": 3}),
        json!({"kv_dtype": "i8", "head_major": true}),
        json!({"kv_dtype": "i8/q8_0", "head_major": true, "page_size": 3}),
        json!({"kv_dtype": "i8", "latent": true, "v_head_dim": 8}),
        json!({"kv_dtype": "q8_0", "latent": true, "head_dim": 64, "v_head_dim": 32}),
    ] {
        assert_passes(fields);
    }
}

#[test]
fn an_output_for_other_keys_or_none_at_all_fails() {
    let window = |keys| json!({"causal": true, "window_left": keys});
    let blocks = |size| json!({"mask": {"block": size}});
    for [fields, other] in [[8, 9].map(window), [8, 9].map(blocks)] {
        let (other, mut step) = (step(other).work, step(fields));
        assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
        step.run().unwrap();
        step.work = other;
        assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
    }
}

/// Those of 4 heads over 2, of size 8, in f16.
const PAIR: u64 = 4 * 4 * 8;
const TOKEN: u64 = 2 * 4 * 8 * 2;
const KEY: u64 = 2 * 2 * 8 * 2;

fn work(fields: Value) -> (u64, u64) {
    let workload = with(fields).unwrap();
    (workload.operations(), workload.bytes())
}

#[test]
fn only_visible_keys_count_as_work() {
    for (fields, pairs, tokens, keys) in [
        (json!({"causal": true, "seqs": [[4, 4], [0, 9]]}), 10, 4, 4),
        (json!({"seqs": [[2, 5]]}), 10, 2, 5),
        (json!({"causal": true, "window_left": 2, "seqs": [[2, 100]]}), 6, 2, 4),
        (json!({"causal": true, "chunk": 4, "seqs": [[3, 10]]}), 7, 3, 6),
        (json!({"causal": true, "seqs": [[5, 2]]}), 3, 5, 2),
        (json!({"key_ranges": {"first": 2, "window": 3}, "seqs": [[2, 100]]}), 10, 2, 6),
        (json!({"key_ranges": {"parents": [-1, 0, 0]}, "seqs": [[3, 13]]}), 35, 3, 13),
        (json!({"key_ranges": [[[0, 2], [1, 3], [7, 99]]]}), 5, 1, 5),
        (json!({"page_size": 4, "shared_prefix": 8, "seqs": [[1, 9], [1, 12]]}), 21, 2, 13),
    ] {
        assert_eq!(work(fields.clone()), (pairs * PAIR, tokens * TOKEN + keys * KEY), "{fields}");
    }
}

#[test]
fn lists_and_masks_count_their_own_bytes_and_only_the_keys_that_they_show() {
    let lists = json!({"count": 3, "index_block": 4, "per_kv_head": true});
    let listed = work(json!({"key_lists": lists, "seqs": [[1, 400]]}));
    assert_eq!(listed, (12 * PAIR, TOKEN + 12 * KEY + 2 * 3 * 4));
    let too_few = work(json!({"key_lists": {"count": 20}, "causal": true, "seqs": [[2, 5]]}));
    assert_eq!(too_few, (9 * PAIR, 2 * TOKEN + 5 * KEY + 2 * 20 * 4));
    let blocks = work(json!({"mask": {"block": 2}, "seqs": [[4, 8]]}));
    assert_eq!(blocks, (8 * PAIR, 4 * TOKEN + 4 * KEY + 4 * 8));
}

#[test]
fn a_key_has_the_bytes_of_its_format() {
    for (mut fields, head_bytes) in [
        (json!({"kv_dtype": "f8e4m3"}), 64 + 64),
        (json!({"k_dtype": "q8_0", "v_dtype": "q4_0"}), 2 * 34 + 2 * 18),
        (json!({"kv_dtype": "i8/f32"}), 64 + 4 + 256),
        (json!({"latent": true}), 128),
    ] {
        fields["head_dim"] = json!(64);
        assert_eq!(work(fields).1, 8 * TOKEN + 9 * 2 * head_bytes);
    }
}
