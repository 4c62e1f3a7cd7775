//! A workload as the columns of a table, and as one word that tells it from every other.

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::Workload;

/// Saved fingerprints depend on this order. Any other column follows, by its name.
const ORDER: &str = "batch_size new_tokens keys total_new_tokens total_keys q_heads kv_heads \
    head_dim v_head_dim dtype kv_dtype latent page_size head_major layers causal window_left \
    window_right chunk scale softcap sinks alibi mask mask_block bias bias_block ranges_per_query \
    lists_per_token list_entries index_block shared_prefix";

impl Workload {
    /// Every key of a workloads file, with its default filled in.
    pub fn fields(&self) -> Map<String, Value> {
        // Through text, an f32 becomes its shortest decimal, and not its digits as an f64.
        let text = serde_json::to_string(self).expect("a workload is plain data");
        serde_json::from_str(&text).expect("a workload is an object")
    }

    /// The work, as the same named numbers, words and switches for every workload.
    ///
    /// `new_tokens` and `keys` are the most that any one of the `batch_size` sequences has.
    pub fn columns(&self) -> Vec<(String, Value)> {
        let (mut fields, spec, shape) = (self.fields(), self.spec(), self.shape());
        for name in ["name", "beside", "at_least", "seqs", "key_ranges", "key_lists"] {
            fields.remove(name);
        }
        let summaries = json!({
            "batch_size": shape.seqs,
            "new_tokens": shape.query_len,
            "keys": self.most_keys(),
            "total_new_tokens": shape.tokens,
            "total_keys": shape.keys,
            "mask": spec.mask,
            "mask_block": self.mask.block(),
            "bias": spec.bias,
            "bias_block": self.bias.block(),
            "lists_per_token": self.key_lists.map(|_| self.lists_per_token()),
            "list_entries": self.key_lists.map(|lists| lists.count),
            "index_block": self.key_lists.map(|lists| lists.index_block),
            "shared_prefix": (self.shared_prefix > 0).then_some(self.shared_prefix),
        });
        fields.extend(summaries.as_object().cloned().unwrap_or_default());
        let ordered = Vec::from_iter(ORDER.split(' ').filter_map(|name| fields.remove_entry(name)));
        ordered.into_iter().chain(fields).collect()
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
        self.seqs.iter().for_each(|[tokens, keys]| hash.update(format!("{tokens}/{keys};")));
        for ranges in self.ranges.iter().flat_map(|ranges| ranges.iter()) {
            ranges.iter().for_each(|keys| hash.update(format!("{}-{},", keys.start, keys.end)));
            hash.update(";");
        }
        hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
