//! What AMD's compiler makes of the kernels, for a GPU that is not here.

use std::collections::BTreeSet;

use heedful::{
    Bucket, DType, KvFormat, Spec,
    backend::{KernelKey, Kernels, Operation, Role, Tiles},
    hal::wgpu::{WgpuTarget, WgslSource},
};

use crate::{
    Outcome, linear,
    main_loop::{Dialect, count, main_loop},
    radv::Listing,
};

const RDNA: Dialect = Dialect {
    is_label: |line| line.starts_with("BB"),
    jump: |line| {
        let (opcode, label) =
            line.split_once(' ').filter(|(opcode, _)| opcode.contains("branch"))?;
        Some((label, opcode == "s_branch"))
    },
    product: "v_wmma_f32_16x16x16_f16",
    needed: &["v_wmma", "ds_store_b16"],
};

fn llama(head_dim: usize) -> Spec {
    Spec::new(32, 8, head_dim, DType::F16).paged(16)
}

fn keys(operation: Operation, spec: Spec) -> Outcome<Vec<KernelKey>> {
    let (target, bucket) = (WgpuTarget::new("rdna3")?, Bucket::new(64, 4096, 4096, 1 << 16));
    Ok(WgslSource::keys(&target, operation, &spec, &bucket, &Tiles::default())?)
}

fn key(spec: Spec, role: Role) -> Outcome<KernelKey> {
    let found = keys(Operation::Attend, spec)?.into_iter().find(|key| key.role == role);
    Ok(found.ok_or(format!("{spec:?} has no {role:?}"))?)
}

fn compile(key: &KernelKey) -> Outcome<Listing> {
    Listing::of(&WgslSource::source(&WgpuTarget::new("rdna3")?, key)?.module())
}

pub fn prefill_takes_a_third_of_the_plain_kernels_instructions() -> Outcome {
    // The plain kernel's, with each of its inner loops counted as often as it turns.
    for (head_dim, plain) in [(64, 2.82), (128, 2.39)] {
        let key = key(llama(head_dim), Role::Prefill)?;
        let listing = compile(&key)?;
        let main = main_loop(&listing.lines(), &RDNA);
        // A subgroup of 64 threads has 16 rows, and does both products for a tile's keys.
        let multiply_adds = 16 * key.tile.keys * 2 * head_dim;
        assert_eq!(count(&main, RDNA.product) * 16 * 16 * 16, multiply_adds);
        let found = (64 * main.len()) as f64 / multiply_adds as f64;
        println!("prefill, heads of {head_dim}: {found:.2} instructions for each multiply-add");
        assert!(3.0 * found <= plain, "heads of {head_dim} take {found}");
    }
    Ok(())
}

pub fn decode_has_four_wide_loads_in_flight() -> Outcome {
    for head_dim in [64, 128] {
        let listing = compile(&key(llama(head_dim), Role::Decode)?)?;
        let lines = listing.lines();
        let without_a_wait = lines.split(|line| line.contains("vmcnt") || (RDNA.is_label)(line));
        let runs = without_a_wait.filter(|run| count(run, "buffer_load_b128") >= 4).count();
        // K's and V's, where they are aligned and where they are not.
        assert!(runs >= 4, "heads of {head_dim} have {runs} such runs of loads");
    }
    Ok(())
}

pub fn no_default_kernel_spills_or_crowds_a_simd() -> Outcome {
    use Operation::{AppendKeys, Attend, Merge};
    let rich = llama(128).with_softcap().with_alibi().with_mask().with_bias().with_key_ranges(2);
    let mut all = BTreeSet::new();
    for spec in [
        llama(64),
        llama(128),
        rich.with_sinks(),
        llama(128).with_key_lists(16, 128),
        Spec::new(32, 8, 128, DType::BF16).paged(16).with_kv_format(KvFormat::Q8_0),
    ] {
        for operation in [Attend, AppendKeys, Merge] {
            all.extend(keys(operation, spec)?);
        }
    }
    let (target, mut sources) = (WgpuTarget::new("rdna3")?, Vec::new());
    for key in all {
        sources.push((format!("{key:?}"), WgslSource::source(&target, &key)?));
    }
    let recurrent = linear::real_sources(&target)?.into_iter().zip(0..);
    sources
        .extend(recurrent.map(|(source, index)| (format!("Linear attention's {index}"), source)));
    for (name, source) in sources {
        let listing = Listing::of(&source.module())?;
        let [spilled, scratch, subgroups] = ["Spilled VGPRs", "Scratch size", "Subgroups per SIMD"]
            .map(|name| listing.figure(name));
        let (spilled, scratch, subgroups) = (spilled?, scratch?, subgroups?);
        println!("{name:.90}: {} registers, {subgroups} to a SIMD", listing.figure("VGPRs")?);
        assert!(spilled == 0 && scratch == 0, "{name} spills {spilled}, to {scratch} bytes");
        assert!(subgroups >= 4, "{name} has {subgroups} subgroups to a SIMD");
    }
    Ok(())
}
