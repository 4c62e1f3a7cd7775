//! Neither a bucket nor a layout changes a result.

use heedful::{
    Attention, Bucket, Cpu, DType, KvCache, KvLayout, Mask, PageAllocator, Result, Runtime, Spec,
    Tensor, TensorMut,
    bucket::BucketSet,
    prefill::{Layout, Prompt, group_as},
};

const PAGE_SIZE: usize = 8;
const DIM: usize = 16;
/// Two steps: new prompts, then a second chunk of one while the others decode.
const STEPS: [[usize; 3]; 2] = [[70, 3, 700], [33, 1, 1]];

/// The bits of each prompt's output, and of the cache.
#[derive(PartialEq)]
struct Bits {
    outputs: Vec<Vec<u32>>,
    cache: [Vec<u8>; 2],
}

/// Serves [`STEPS`] in `bucket`.
fn serve(layout: Layout, bucket: Bucket) -> Result<Bits> {
    let runtime = Runtime::<Cpu>::cpu()?;
    let set = BucketSet::builder(Bucket::new(3, 773, 700, 808)).buckets([bucket]).build()?;
    let spec = Spec::new(1, 1, DIM, DType::F32).paged(PAGE_SIZE);
    let attention = Attention::new(&runtime, spec)?.with_buckets(&set)?;
    let mut cache = KvCache::new(&attention, 110, KvLayout::TokenMajor)?;
    let mut pages = PageAllocator::new(110, PAGE_SIZE)?;
    let (mut rng, mut outputs) = (fastrand::Rng::with_seed(0), Vec::new());

    for lengths in STEPS {
        let mut prompts = Vec::new();
        for (tokens, id) in lengths.into_iter().zip(0..) {
            prompts.push(Prompt::new(tokens).after(pages.seq_len(id)));
            pages.append(id, tokens).map(drop)?;
        }
        let [group] = &group_as(layout, &prompts, &set)?[..] else { panic!("one group") };
        let firsts = group.first_token_indices();
        let spans =
            || firsts.iter().zip(lengths).map(|(first, len)| first * DIM..(first + len) * DIM);
        // Padding holds NaN, which would spoil any output or page that it reached.
        let qkv = [(); 3].map(|()| {
            let mut values = vec![f32::NAN; bucket.tokens * DIM];
            spans().for_each(|span| values[span].fill_with(|| rng.f32() - 0.5));
            values
        });
        let shape = [group.shape()[0], group.shape()[1], 1, DIM];
        let [q, k, v] = qkv.each_ref().map(|values| Tensor::from_slice(values, &shape));

        let table = |prompt| pages.block_table(prompt as u64);
        cache.append(&attention.plan_append(&group.slot_mapping(PAGE_SIZE, table)?)?, k?, v?)?;
        let mut out = vec![f32::NAN; bucket.tokens * DIM];
        let mut plan = attention.plan_in(bucket, &group.paged_batch(table), Mask::causal())?;
        plan.run(cache.inputs(q?)?, TensorMut::from_slice(&mut out, &shape)?)?;
        assert!(spans().flat_map(|span| &out[span]).all(|value| value.is_finite()));
        outputs.extend(spans().map(|span| out[span].iter().map(|value| value.to_bits()).collect()));
    }
    let [k, v] = cache.tensors().map(|tensor| tensor.to_bytes(runtime.device()));
    Ok(Bits { outputs, cache: [k?, v?] })
}

fn merged_in_the_tightest_bucket() -> Bits {
    serve(Layout::Merged, Bucket::new(3, 773, 773, 808)).unwrap()
}

#[test]
fn merged_and_padded_prefill_give_the_same_outputs_and_the_same_cache() {
    let padded = serve(Layout::Padded, Bucket::new(4, 4 * 768, 768, 1000)).unwrap();
    assert!(padded == merged_in_the_tightest_bucket());
}

#[test]
fn the_bucket_never_changes_a_results_bits() {
    let roomy = serve(Layout::Merged, Bucket::new(256, 4096, 4096, 1 << 20)).unwrap();
    assert!(roomy == merged_in_the_tightest_bucket());
}
