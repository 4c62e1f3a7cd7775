//! A program that is needed after warm-up: what then happens, and why it is new.

use std::mem::discriminant;

use heedful_kernels::{AnySpec, KernelKey};
use serde_json::{Value, json};

/// What happens when a plan needs a new program after [`Runtime::warm_up`](crate::Runtime::warm_up).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LateCompile {
    /// Planning fails with [`Error::CompileAfterWarmUp`](crate::Error::CompileAfterWarmUp).
    #[default]
    Error,
    /// The program is compiled, with a warning.
    Warn,
}

/// Says how `key` differs from the most similar of the keys that have been compiled.
pub(crate) fn explain_new_key(
    key: &KernelKey<AnySpec>,
    mut compiled: Vec<KernelKey<AnySpec>>,
) -> String {
    compiled.retain(|other| discriminant(&other.spec) == discriminant(&key.spec));
    if compiled.is_empty() {
        let operator = key.spec.operator();
        return format!(
            "a program of {operator} was needed after warm-up, which had no such layer"
        );
    }
    compiled.retain(|other| other.role == key.role);
    // Largest first, so that of buckets that differ alike, the one nearest an overflow is shown.
    compiled.sort_unstable_by(|a, b| b.cmp(a));
    let nearest = compiled.iter().map(|other| (other.spec != key.spec, differences(key, other)));
    let new = match nearest.min_by_key(|(other_spec, parts)| (*other_spec, parts.len())) {
        Some((_, parts)) => parts.join(", "),
        None => format!("role is {:?}, which nothing was compiled for", key.role),
    };
    format!("a {:?} program was needed after warm-up. New in its key: {new}", key.role)
}

fn differences(new: &KernelKey<AnySpec>, old: &KernelKey<AnySpec>) -> Vec<String> {
    let mut parts = Vec::new();
    compare("", &json!(new), &json!(old), &mut parts);
    parts
}

fn compare(path: &str, is: &Value, was: &Value, parts: &mut Vec<String>) {
    if let (Value::Object(fields), Value::Object(_)) = (is, was) {
        fields
            .iter()
            .for_each(|(name, is)| compare(&format!("{path}.{name}"), is, &was[name], parts));
    } else if is != was {
        parts.push(format!("{} is {is} (the nearest program has {was})", &path[1..]));
    }
}

#[cfg(test)]
mod tests {
    use heedful_kernels::Role;

    use super::*;
    use crate::{Bucket, DType, Spec};

    #[test]
    fn a_new_bucket_is_blamed_on_just_the_axes_that_differ_from_the_nearest() {
        let key = |seqs, keys| {
            let key = KernelKey::new(Role::Decode, Spec::new(4, 4, 64, DType::F16));
            key.with_bucket(Bucket::new(seqs, seqs, 1, keys)).erased()
        };
        assert_eq!(
            explain_new_key(&key(8, 4096), vec![key(8, 512), key(8, 1024), key(16, 4096)]),
            "a Decode program was needed after warm-up. New in its key: bucket.keys is 4096 (the \
             nearest program has 1024)"
        );
    }
}
