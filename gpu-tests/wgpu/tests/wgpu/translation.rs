//! What naga can tell of the shaders, for the drivers that are not here to run them.

use std::collections::BTreeSet;

use heedful::{
    Bucket, DType, Device, Spec,
    backend::{KernelKey, Kernels, Operation, Role, Tiles},
    hal::wgpu::{Wgpu, WgslSource},
};
use naga::{
    AddressSpace, Module,
    back::{hlsl, msl},
    valid::{Capabilities, ValidationFlags, Validator},
};

use crate::{Outcome, devices};

fn parse(device: &Wgpu, key: &KernelKey) -> Outcome<Module> {
    let code = WgslSource::source(device, key)?.module(device.limits());
    Ok(naga::front::wgsl::parse_str(&code).map_err(|error| error.emit_to_string(&code))?)
}

pub fn every_kernel_translates_to_msl_and_hlsl() -> Outcome {
    let plain = Spec::new(8, 2, 128, DType::F16).paged(16);
    let rich = Spec::new(3, 1, 21, DType::BF16).with_kv_dtype(DType::F8E4M3).with_softcap();
    let rich = rich.with_sinks().with_alibi().with_mask().with_bias();
    let operations = [Operation::Attend, Operation::AppendKeys, Operation::Merge];
    for device in [Wgpu::new()?, devices::least()?] {
        let mut keys = BTreeSet::new();
        for (spec, operation) in [plain, rich].iter().flat_map(|spec| operations.map(|o| (spec, o)))
        {
            let bucket = Bucket::new(4, 64, 64, 1024);
            keys.extend(WgslSource::keys(&device, operation, spec, &bucket, &Tiles::default())?);
        }
        assert_eq!(BTreeSet::from_iter(keys.iter().map(|key| key.role)).len(), 5);
        keys.iter().try_for_each(|key| translate(&parse(&device, key)?))?;
    }
    Ok(())
}

fn translate(module: &Module) -> Outcome {
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(module)?;

    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, metal) = msl::write_string(module, &info, &options, &Default::default())?;
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        immediates_target: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        ..Default::default()
    };
    let directx = hlsl::Writer::new(String::new(), &options, &Default::default())
        .write(module, &info, None)?;

    assert!(matches!(metal.entry_point_names[..], [Ok(_)]), "{:?}", metal.entry_point_names);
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
        let spec = Spec::new(group, 1, head_dim, dtype).with_v_head_dim(v_head_dim);
        assert!(!WgslSource::tile_candidates(&device, &spec, Role::Prefill).is_empty());
        for role in [Role::Prefill, Role::Decode] {
            for tile in WgslSource::tile_candidates(&device, &spec, role) {
                let module = parse(&device, &KernelKey::new(role, spec).with_tile(tile))?;
                let bytes = workgroup_bytes(&module);
                assert!(bytes <= 16384, "{role:?} takes {bytes} bytes for {tile:?} and {spec:?}");
            }
        }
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
