//! What naga and Tint can tell of the shaders, for the drivers that are not here to run them.

use std::{
    collections::BTreeSet,
    env,
    path::Path,
    process::{Command, Stdio},
};

use heedful::{
    Bucket, DType, KvFormat, Spec,
    backend::{KernelKey, Kernels, Operation, Role, Tiles},
    hal::wgpu::{Wgpu, WgslSource},
};
use naga::{
    AddressSpace, Binding, BuiltIn, Module, TypeInner,
    back::{hlsl, msl},
    valid::{Capabilities, ModuleInfo, ValidationFlags, Validator},
};

use crate::{Outcome, devices, linear};

/// The variable that names a folder in which npm has installed `webgpu`.
pub const TINT: &str = "HEEDFUL_TINT";

fn parse(source: &WgslSource) -> Outcome<Module> {
    let code = source.module();
    Ok(naga::front::wgsl::parse_str(&code).map_err(|error| error.emit_to_string(&code))?)
}

/// Between them, these have every type, format and feature.
fn specs() -> [Spec; 5] {
    let rich = Spec::new(3, 1, 21, DType::BF16).with_kv_dtype(DType::F8E4M3).with_softcap();
    let rich = rich.with_sinks().with_alibi().with_mask().with_bias().with_key_ranges(2);
    let mut scaled = rich.with_kv_format(KvFormat::Scaled { groups: 3 }).with_key_lists(8, 4);
    (scaled.k_dtype, scaled.v_dtype) = (DType::I8, DType::F8E5M2);
    let blocks = Spec::new(4, 4, 64, DType::F32).with_k_format(KvFormat::Q8_0);
    let latent = Spec::new(16, 1, 576, DType::F16).with_v_head_dim(512).with_key_lists(64, 1);
    [
        Spec::new(8, 2, 128, DType::F16).paged(16),
        rich,
        scaled,
        blocks.with_v_format(KvFormat::Q4_0),
        latent,
    ]
}

/// Every program of those specs and of linear attention, with the adapter's features and without.
fn every_kernel() -> Outcome<Vec<(String, WgslSource)>> {
    use Operation::{AppendKeys, AppendValues, Attend, Merge};
    let (bucket, tiles) = (Bucket::new(4, 64, 64, 1024), Tiles::default());
    let recurrent = linear::real_sources(&devices::least()?)?.into_iter().zip(0..);
    let mut all = Vec::from_iter(
        recurrent.map(|(source, index)| (format!("Linear attention's {index}"), source)),
    );
    for device in [Wgpu::builder().without_matrices().default_limits().build()?, devices::least()?]
    {
        let mut keys = BTreeSet::new();
        for spec in specs() {
            for operation in [Attend, AppendKeys, AppendValues, Merge] {
                keys.extend(WgslSource::keys(&device, operation, &spec, &bucket, &tiles)?);
            }
        }
        assert_eq!(BTreeSet::from_iter(keys.iter().map(|key| key.role)).len(), 6);
        for key in keys {
            all.push((format!("{key:?}"), WgslSource::source(&device, &key)?));
        }
    }
    Ok(all)
}

pub fn every_kernel_translates_to_msl_and_hlsl() -> Outcome {
    every_kernel()?.iter().try_for_each(|(_, source)| translate(&parse(source)?))?;
    // DirectX has no matrices.
    let (device, spec) = (devices::best()?, specs()[0]);
    let tile = WgslSource::tile_candidates(&device, &spec, Role::Prefill)[0];
    let key = KernelKey::new(Role::Prefill, spec).with_tile(tile);
    to_metal(&parse(&WgslSource::source(&device, &key)?)?).map(drop)
}

pub fn every_kernel_passes_tint() -> Outcome {
    let modules =
        Vec::from_iter(every_kernel()?.into_iter().map(|(name, source)| (name, source.text())));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tint.mjs");
    let mut node =
        Command::new("node").arg(script).arg(env::var(TINT)?).stdin(Stdio::piped()).spawn()?;
    serde_json::to_writer(
        std::io::BufWriter::new(node.stdin.take().expect("stdin is piped")),
        &modules,
    )?;
    assert!(node.wait()?.success(), "Tint rejects a kernel");
    Ok(())
}

/// For HLSL naga computes these built-ins itself, but only where they are arguments.
fn has_subgroup_built_in_in_a_struct(module: &Module) -> bool {
    use BuiltIn::{NumSubgroups, SubgroupId, SubgroupInvocationId, SubgroupSize};
    let members = module.types.iter().flat_map(|(_, ty)| match &ty.inner {
        TypeInner::Struct { members, .. } => &members[..],
        _ => &[],
    });
    let built_ins =
        [NumSubgroups, SubgroupId, SubgroupInvocationId, SubgroupSize].map(Binding::BuiltIn);
    members.flat_map(|member| &member.binding).any(|binding| built_ins.contains(binding))
}

fn to_metal(module: &Module) -> Outcome<ModuleInfo> {
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(module)?;
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, metal) = msl::write_string(module, &info, &options, &Default::default())?;
    assert!(matches!(metal.entry_point_names[..], [Ok(_)]), "{:?}", metal.entry_point_names);
    Ok(info)
}

fn translate(module: &Module) -> Outcome {
    assert!(!has_subgroup_built_in_in_a_struct(module));
    let info = to_metal(module)?;
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    let directx = hlsl::Writer::new(String::new(), &options, &Default::default())
        .write(module, &info, None)?;
    assert!(matches!(directx.entry_point_names[..], [Ok(_)]), "{:?}", directx.entry_point_names);
    Ok(())
}

/// A software driver has more workgroup memory than it admits to, and would hide an excess.
pub fn no_tile_exceeds_the_default_workgroup_memory() -> Outcome {
    let device = Wgpu::builder().default_limits().build()?;
    let shapes = [(8, 1, 1), (8, 128, 128), (5, 80, 256), (3, 576, 512), (1, 32, 576)];
    for (dtype, (group, head_dim, v_head_dim)) in
        [DType::F32, DType::F16].into_iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape)))
    {
        let spec = Spec::new(group, 1, head_dim, dtype).with_v_head_dim(v_head_dim).paged(16);
        let spec = if dtype == DType::F32 { spec.with_mask() } else { spec };
        assert!(!WgslSource::tile_candidates(&device, &spec, Role::Prefill).is_empty());
        for role in [Role::Prefill, Role::Decode] {
            for tile in WgslSource::tile_candidates(&device, &spec, role) {
                let key = KernelKey::new(role, spec).with_tile(tile);
                let bytes = workgroup_bytes(&parse(&WgslSource::source(&device, &key)?)?);
                assert!(bytes <= 16384, "{role:?} takes {bytes} bytes for {tile:?} and {spec:?}");
            }
        }
    }
    for source in linear::real_sources(&device)? {
        assert!(workgroup_bytes(&parse(&source)?) <= 16384);
    }
    Ok(())
}

/// As WebGPU counts them, with each variable rounded up to 16.
fn workgroup_bytes(module: &Module) -> u32 {
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables.filter(|variable| variable.space == AddressSpace::WorkGroup);
    shared
        .map(|variable| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum()
}
