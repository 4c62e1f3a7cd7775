//! Which programs a spec gets. These need no device.

use std::collections::BTreeSet;

use heedful::{
    Bucket, DType, KvFormat, Spec,
    backend::{KernelKey, Kernels, Operation, Tiles},
    hal::cuda::{CudaSource, CudaTarget},
};

use crate::Outcome;

const MAX_HEAD_DIM: usize = 576;

fn keys(target: &CudaTarget, spec: Spec, bucket: Bucket) -> Outcome<Vec<KernelKey>> {
    let keys = CudaSource::keys(target, Operation::Attend, &spec, &bucket, &Tiles::default());
    Ok(keys.map_err(|error| format!("{spec:?}: {error}"))?)
}

/// Prefill's program and decode's, on the GPUs that have the least shared memory.
fn on_a_consumer_gpu(spec: Spec) -> Outcome<[CudaSource; 2]> {
    let target = CudaTarget::new(86)?;
    let keys = keys(&target, spec, Bucket::new(4, 512, 512, 512))?;
    Ok([CudaSource::source(&target, &keys[0])?, CudaSource::source(&target, &keys[1])?])
}

pub fn every_head_size_has_tiles_that_fit_the_smallest_gpu() -> Outcome {
    let target = CudaTarget::new(86)?;
    for dtype in [DType::F32, DType::F16] {
        for (dim, group) in (1..=MAX_HEAD_DIM).flat_map(|dim| [1, 5, 128].map(|group| (dim, group)))
        {
            let plain = Spec::new(group, 1, dim, dtype);
            let scaled =
                |groups| plain.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups });
            let wide = plain.with_v_head_dim(MAX_HEAD_DIM);
            for spec in [plain, plain.with_kv_dtype(DType::F32), wide, scaled(1), scaled(dim)] {
                keys(&target, spec, Bucket::new(1, 2, 2, 2))?;
                keys(&target, spec.with_invariant(), Bucket::new(1, 2, 2, 2))?;
            }
        }
    }
    let error = keys(&target, Spec::new(1, 1, 577, DType::F16), Bucket::new(1, 2, 2, 2));
    let refused = |text: &str| text.ends_with("head_dim is 577, but the limit on CUDA is 576");
    assert!(error.unwrap_err().message().is_some_and(refused));
    Ok(())
}

pub fn two_blocks_fit_a_consumer_gpu() -> Outcome {
    for dim in [64, 128, 256] {
        let spec = Spec::new(32, 8, dim, DType::F16).paged(16);
        for spec in [spec, spec.with_kv_dtype(DType::F8E4M3), spec.with_kv_format(KvFormat::Q8_0)] {
            // A multiprocessor has 100 KiB, and the driver keeps 1 KiB of each block's.
            let bytes = on_a_consumer_gpu(spec)?.map(|source| source.shared_bytes);
            assert!(bytes.iter().all(|&bytes| bytes <= 49 << 10), "{spec:?} takes {bytes:?}");
        }
    }
    Ok(())
}

pub fn large_heads_and_quantized_caches_take_tensor_cores() -> Outcome {
    let latent = Spec::new(128, 1, 576, DType::BF16).with_v_head_dim(512);
    let llama = Spec::new(32, 8, 128, DType::F16);
    for spec in [
        latent,
        latent.with_kv_dtype(DType::F8E4M3),
        Spec::new(32, 4, 512, DType::BF16),
        llama.with_kv_format(KvFormat::Q4_0),
        llama.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups: 4 }),
    ] {
        assert_eq!(on_a_consumer_gpu(spec)?.map(|source| source.entry), ["attend_tensor_core"; 2]);
    }
    Ok(())
}

pub fn buckets_share_programs_unless_shapes_are_static() -> Outcome {
    let sizes = (0..12).flat_map(|n| (12..22).map(move |keys| (1 << n, 1 << keys)));
    let buckets =
        Vec::from_iter(sizes.map(|(tokens, keys)| Bucket::new(tokens, tokens, tokens, keys)));
    let count = |static_shapes| -> Outcome<usize> {
        let (target, mut all) =
            (CudaTarget::new(90)?.static_shapes(static_shapes), BTreeSet::new());
        for &bucket in &buckets {
            all.extend(keys(&target, Spec::new(32, 8, 128, DType::F16).paged(16), bucket)?);
        }
        Ok(all.len())
    };
    // Prefill with and without joins, decode and reduce.
    assert_eq!(count(false)?, 4);
    assert!(count(true)? >= 2 * buckets.len());
    Ok(())
}
