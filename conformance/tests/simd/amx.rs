//! What holds of AMX alone. `scripts/test-amx` runs it on a model of the tiles.

use heedful::{
    Attention, Batch, Cpu, DType, DeviceTensor, KvCache, KvFormat, KvLayout, Mask, Products,
    Result, Runtime, Sequence, Spec,
};
use heedful_conformance::Case;

type Property = fn() -> Result<()>;

pub const ALL: &[(&str, Property)] = named![
    whole_calls_have_the_bits_that_sapphire_rapids_gave,
    tiles_are_the_default_and_short_prompts_stay_in_f32,
];

fn cpu(products: Products) -> Result<Runtime<Cpu>> {
    Ok(Runtime::new(Cpu::builder().products(products).threads(1).build()?))
}

fn whole_calls_have_the_bits_that_sapphire_rapids_gave() -> Result<()> {
    let layer = |dim, dtype| Spec::new(6, 2, dim, dtype).paged(16);
    // The larger scale makes rows raise their references.
    let recorded = [
        (layer(128, DType::BF16), 25, 0.1, 0x56d0_041c_c1de_865a),
        (layer(80, DType::BF16), 5, 1.0, 0xeb79_5d1a_ef35_57bb),
        (layer(64, DType::F16), 25, 1.0, 0x8f1a_da4d_e0c4_1bd9),
        (layer(64, DType::F32).with_kv_dtype(DType::F16), 25, 0.1, 0xa9ae_a646_9656_d135),
        (layer(64, DType::F32).with_kv_format(KvFormat::Q8_0), 25, 1.0, 0x0a6b_ead4_7fc0_220c),
    ];
    for (spec, tokens, scale, expected) in recorded {
        assert_eq!(checksum(spec, tokens, scale)?, expected, "{spec:?}");
    }
    Ok(())
}

/// FNV-1a of the output of `tokens` on 1,100 keys, all drawn by a linear congruential generator.
fn checksum(spec: Spec, tokens: usize, scale: f32) -> Result<u64> {
    const KEYS: usize = 1100;
    let (runtime, mut state) = (cpu(Products::Amx)?, 1u64);
    let device = runtime.device();
    let mut random = |tokens, heads| {
        let values = std::iter::repeat_with(|| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f32 / 4_194_304.0 - 2.0
        });
        let values = Vec::from_iter(values.take(tokens * heads * spec.head_dim));
        DeviceTensor::from_f32(device, spec.dtype, &[tokens, heads, spec.head_dim], &values)
    };
    let (q, k, v) = (random(tokens, 6)?, random(KEYS, 2)?, random(KEYS, 2)?);
    let (attention, pages) = (Attention::new(&runtime, spec)?, KEYS.div_ceil(16));
    let mut cache = KvCache::new(&attention, pages, KvLayout::TokenMajor)?;
    cache.append(&attention.plan_append(&Vec::from_iter(0..KEYS as i64))?, k.view(), v.view())?;

    let mut batch = Batch::new();
    batch.push_paged(Sequence::new(tokens, KEYS), 0..pages as i32);
    let mut out = DeviceTensor::zeros(device, spec.dtype, &[tokens, 6, spec.head_dim])?;
    let inputs = cache.inputs(q.view())?.scale(scale);
    attention.plan(&batch, Mask::causal())?.run(inputs, out.view_mut())?;
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Ok(out.to_bytes(device)?.into_iter().fold(0xcbf2_9ce4_8422_2325, fnv))
}

fn tiles_are_the_default_and_short_prompts_stay_in_f32() -> Result<()> {
    let spec = Spec::new(4, 1, 32, DType::F32).with_kv_format(KvFormat::Q8_0);
    for (lengths, is_on_tiles) in [((16, 16), false), ((5, 200), false), ((16, 200), true)] {
        let case = Case::random(spec, Mask::causal(), &[lengths], 8)?;
        let by_default = case.run(&Runtime::cpu()?)?;
        assert_eq!(by_default != case.run(&cpu(Products::F32)?)?, is_on_tiles, "{lengths:?}");
    }
    Ok(())
}

/// ggml configures a thread's tiles once, and its products break if that is changed.
#[cfg(target_arch = "x86_64")]
pub fn the_hosts_tile_configuration_is_restored() -> Result<()> {
    let (mut before, mut after) = ([0u8; 64], [0u8; 64]);
    // Palette 1, with one tile of 3 rows of 8 bytes.
    (before[0], before[16], before[48]) = (1, 8, 3);
    let case = Case::random(Spec::new(1, 1, 32, DType::BF16), Mask::full(), &[(40, 64)], 9)?;
    let runtime = cpu(Products::Amx)?;
    // SAFETY: the device has found that this process may use tiles, and the configuration is valid.
    unsafe { std::arch::asm!("ldtilecfg [{}]", in(reg) &raw const before) };
    case.run(&runtime)?;
    // SAFETY: as above, and the instruction writes 64 bytes.
    unsafe { std::arch::asm!("sttilecfg [{}]", "tilerelease", in(reg) &raw mut after) };
    assert_eq!(before, after);
    Ok(())
}
