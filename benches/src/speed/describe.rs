//! A workload as the columns of a table, and as one word that tells it from every other.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Workload;
use crate::KvTypes;

impl Workload {
    /// The workload's shape, as the same named numbers, words and switches for every workload.
    ///
    /// `new_tokens` and `keys` are the most that any one of the `batch_size` sequences has.
    pub fn columns(&self) -> Vec<(&'static str, Value)> {
        let Self { spec, mask, seqs, .. } = self;
        // The shortest decimal that is this f32, and not its digits as an f64.
        let number =
            |value: Option<f32>| json!(value.and_then(|x| x.to_string().parse::<f64>().ok()));
        vec![
            ("batch_size", json!(seqs.len())),
            ("new_tokens", json!(self.shape().query_len)),
            ("keys", json!(self.most_keys())),
            ("total_new_tokens", json!(self.tokens())),
            ("total_keys", json!(self.shape().keys)),
            ("q_heads", json!(spec.q_heads)),
            ("kv_heads", json!(spec.kv_heads)),
            ("head_dim", json!(spec.head_dim)),
            ("v_head_dim", json!(spec.v_head_dim)),
            ("dtype", json!(spec.dtype.name())),
            ("kv_dtype", json!(KvTypes::of(spec).to_string())),
            ("latent", json!(self.latent)),
            ("page_size", json!(spec.page_size)),
            ("head_major", json!(self.head_major)),
            ("layers", json!(self.layers)),
            ("causal", json!(mask.causal)),
            ("window_left", json!(mask.window_left)),
            ("window_right", json!(mask.window_right)),
            ("chunk", json!(mask.chunk)),
            ("scale", number(self.scale)),
            ("softcap", number(spec.softcap.then_some(self.softcap))),
            ("sinks", json!(spec.sinks)),
            ("alibi", json!(spec.alibi)),
            ("mask", json!(spec.mask)),
            ("mask_block", json!(self.mask_block)),
            ("bias", json!(spec.bias)),
            ("bias_block", json!(self.bias_block)),
            ("ranges_per_query", json!(spec.key_ranges)),
            ("lists_per_token", json!(spec.key_lists.map(|_| self.lists_per_token))),
            ("list_entries", json!(spec.key_lists.map(|lists| lists.entries))),
            ("index_block", json!(spec.key_lists.map(|lists| lists.index_block))),
            ("shared_prefix", json!((self.shared_prefix > 0).then_some(self.shared_prefix))),
            ("by_hand", json!(self.by_hand)),
            ("invariant", json!(spec.invariant)),
        ]
    }

    /// A word that two workloads share only if they do the same work, whatever their names.
    ///
    /// Baselines keep it. An option that is off plays no part, so new options do not change it.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for (name, value) in self.columns() {
            if !matches!(value, Value::Null | Value::Bool(false)) {
                hash.update(format!("{name}={value};"));
            }
        }
        self.seqs.iter().for_each(|seq| hash.update(format!("{}/{};", seq.tokens, seq.keys)));
        for ranges in self.key_ranges.iter().flatten() {
            ranges.iter().for_each(|keys| hash.update(format!("{}-{},", keys.start, keys.end)));
            hash.update(";");
        }
        hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::speed::workload_file::tests::with;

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
}
