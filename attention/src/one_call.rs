//! Attention in one call, on plain slices.

use std::sync::LazyLock;

use crate::{
    Attention, Batch, Cpu, Element, Inputs, Mask, Result, Runtime, Sequence, Spec, Tensor,
    TensorMut, error::ensure,
};

/// Computes attention for one sequence on all the CPU's cores.
///
/// `q` is `[tokens, q_heads, head_dim]`, `k` and `v` are `[keys, kv_heads, dim]`, and the result is
/// `[tokens, q_heads, v_head_dim]`. The last token stands at the position of the last key. For
/// batches, caches, other devices and optional features, use [`Attention`].
///
/// ```
/// use heedful::{DType, Mask, Spec, attend};
///
/// let (q, k, v) = ([0.0, 0.0], [1.0, 1.0], [2.0, 4.0]);
/// let out = attend::<f32>(Spec::new(1, 1, 1, DType::F32), Mask::causal(), &q, &k, &v)?;
/// assert_eq!(out, [2.0, 3.0]);
/// # Ok::<(), heedful::Error>(())
/// ```
pub fn attend<T: Element>(spec: Spec, mask: Mask, q: &[T], k: &[T], v: &[T]) -> Result<Vec<T>> {
    static RUNTIME: LazyLock<Result<Runtime<Cpu>>> = LazyLock::new(Runtime::cpu);
    let attention = Attention::new(RUNTIME.as_ref().map_err(Clone::clone)?, spec)?;
    ensure!(spec.page_size.is_none(), "attend takes no paged spec: use Attention for a cache");

    let q = tokens_of("q", q, spec.q_heads, spec.head_dim)?;
    let k = tokens_of("k", k, spec.kv_heads, spec.head_dim)?;
    let v = tokens_of("v", v, spec.kv_heads, spec.v_head_dim)?;
    let (tokens, keys) = (q.shape()[0], k.shape()[0]);
    let mut plan = attention.plan(&Batch::from_iter([Sequence::new(tokens, keys)]), mask)?;

    let shape = [tokens, spec.q_heads, spec.v_head_dim];
    let mut out = vec![T::zeroed(); shape.iter().product()];
    plan.run(Inputs::new(q, k, v), TensorMut::from_slice(&mut out, &shape)?)?;
    Ok(out)
}

fn tokens_of<'a, T: Element>(
    name: &str,
    data: &'a [T],
    heads: usize,
    dim: usize,
) -> Result<Tensor<'a>> {
    let len = data.len();
    ensure!(
        len.is_multiple_of(heads * dim),
        "{name} has {len} elements, but each token has {heads} heads of {dim}"
    );
    Tensor::from_slice(data, &[len / (heads * dim), heads, dim])
}
