//! A workload as the columns of a table, and as one word that tells it from every other.

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{Work, Workload};

/// Saved fingerprints depend on this order. Any other column follows, by its name.
const ORDER: &str = "batch_size new_tokens keys total_new_tokens total_keys q_heads kv_heads \
    head_dim v_head_dim dtype kv_dtype latent page_size head_major layers causal window_left \
    window_right chunk scale softcap sinks alibi mask mask_block bias bias_block ranges_per_query \
    lists_per_token list_entries index_block shared_prefix";

impl Workload {
    /// Every key of a workloads file, with its default filled in.
    pub fn fields(&self) -> Map<String, Value> {
        object(self)
    }

    /// The work, as the same named numbers, words and switches for every workload of its operator.
    ///
    /// `new_tokens` and `keys` are the most that any one of the `batch_size` sequences has.
    pub fn columns(&self) -> Vec<(String, Value)> {
        let (mut fields, shape) = (object(&self.work), self.shape());
        fields.retain(|name, _| !["seqs", "key_ranges", "key_lists"].contains(&name.as_str()));
        fields.extend(object(&json!({
            "batch_size": shape.seqs,
            "new_tokens": shape.query_len,
            "keys": self.seqs().iter().map(|[_, keys]| keys).max(),
            "total_new_tokens": shape.tokens,
            "total_keys": shape.keys,
        })));
        if let Work::Attention(work) = &self.work {
            let spec = work.spec();
            fields.extend(object(&json!({
                "mask": spec.mask,
                "mask_block": work.mask.block(),
                "bias": spec.bias,
                "bias_block": work.bias.block(),
                "lists_per_token": spec.key_lists.map(|_| work.lists_per_token()),
                "list_entries": spec.key_lists.map(|lists| lists.entries),
                "index_block": spec.key_lists.map(|lists| lists.index_block),
                "shared_prefix": (work.shared_prefix > 0).then_some(work.shared_prefix),
            })));
        }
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
        self.seqs().iter().for_each(|[tokens, keys]| hash.update(format!("{tokens}/{keys};")));
        let ranges =
            if let Work::Attention(work) = &self.work { work.ranges.as_ref() } else { None };
        for ranges in ranges.into_iter().flat_map(|ranges| ranges.iter()) {
            ranges.iter().for_each(|keys| hash.update(format!("{}-{},", keys.start, keys.end)));
            hash.update(";");
        }
        hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

fn object(value: &impl serde::Serialize) -> Map<String, Value> {
    // Through text, an f32 becomes its shortest decimal, and not its digits as an f64.
    let text = serde_json::to_string(value).expect("a workload is plain data");
    serde_json::from_str(&text).expect("a workload is an object")
}
