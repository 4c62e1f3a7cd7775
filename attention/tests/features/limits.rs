//! The stated limits can be reached, and one more is refused.

use heedful::{limits::*, *};

fn attention(spec: Spec) -> Attention<Cpu> {
    Attention::new(&Runtime::cpu().unwrap(), spec).unwrap()
}

#[test]
fn the_longest_sequence_keeps_its_precision() {
    // One page stands for them all. Equal terms are the worst case for a running sum.
    let (page_size, value) = (4096, 0.1f32);
    let attention = attention(Spec::new(1, 1, 1, DType::F32).paged(page_size));
    let page = vec![value; page_size];
    let cache = Tensor::from_slice(&page, &[1, page_size, 1, 1]).unwrap();
    for tokens in [1, 33] {
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(tokens, MAX_KEYS), vec![0; MAX_KEYS / page_size]);
        let (q, mut out) = (vec![1.0f32; tokens], vec![0.0f32; tokens]);
        let inputs = Inputs::new(Tensor::from_slice(&q, &[tokens, 1, 1]).unwrap(), cache, cache);
        let mut plan = attention.plan(&batch, Mask::causal()).unwrap();
        plan.run(inputs, TensorMut::from_slice(&mut out, &[tokens, 1, 1]).unwrap()).unwrap();
        assert!(out.iter().all(|x| (x / value - 1.0).abs() < 5e-5), "{tokens} tokens: {out:?}");
    }
}

#[test]
fn the_largest_batch_runs() {
    let values: Vec<f32> = (0..MAX_SEQS).map(|i| (i % 1000) as f32).collect();
    let (shape, mut out) = ([MAX_SEQS, 1, 1], vec![f32::NAN; MAX_SEQS]);
    let tensor = Tensor::from_slice(&values, &shape).unwrap();
    let batch = Batch::packed(std::iter::repeat_n(1, MAX_SEQS));
    let mut plan = attention(Spec::new(1, 1, 1, DType::F32)).plan(&batch, Mask::full()).unwrap();
    let outputs = TensorMut::from_slice(&mut out, &shape).unwrap();
    plan.run(Inputs::new(tensor, tensor, tensor), outputs).unwrap();
    assert!(out == values);
}

#[test]
fn one_call_serves_the_most_heads_at_the_largest_size() {
    let spec = Spec::new(MAX_HEADS, 1, MAX_HEAD_DIM, DType::F32);
    let (q, k) = (vec![0.0f32; MAX_HEADS * MAX_HEAD_DIM], vec![1.0; 2 * MAX_HEAD_DIM]);
    let v = [[1.0; MAX_HEAD_DIM], [3.0; MAX_HEAD_DIM]].concat();
    assert!(attend(spec, Mask::causal(), &q, &k, &v).unwrap() == vec![2.0; q.len()]);
}

#[test]
fn one_past_a_limit_is_refused() {
    let attention = attention(Spec::new(1, 1, 1, DType::F32));
    let (one, empty) = (|sequence| Batch::from_iter([sequence]), vec![0; MAX_SEQS + 1]);
    for (batch, what, limit) in [
        (one(Sequence::new(1, MAX_KEYS + 1)), "seq_lens[0] is 16777217", 16_777_216),
        (one(Sequence::new(MAX_TOKENS + 1, 1)), "the batch has 268435457 new tokens", 268_435_456),
        (Batch::packed(empty), "the batch has 1048577 sequences", 1_048_576),
    ] {
        let refusal = attention.plan(&batch, Mask::full()).unwrap_err().to_string();
        assert_eq!(refusal, format!("{what}, but the limit is {limit}"));
    }
}
