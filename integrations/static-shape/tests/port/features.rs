//! This port lists no features, so it is given none beyond the baseline.

use heedful::{
    Attention, Bucket, DType, Error, KvFormat, Runtime, Spec, WarmUp,
    bucket::{BucketSet, Ladder},
    model::{Model, TokenLimits},
};
use heedful_static_shape::StaticShape;

fn other_specs() -> impl Iterator<Item = (String, Spec)> {
    let spec = Spec::new(2, 1, 32, DType::F32).paged(4);
    let scaled = spec.with_kv_dtype(DType::F8E4M3).with_v_format(KvFormat::Scaled { groups: 1 });
    let blocks = KvFormat::BLOCKS.iter().map(move |&it| (it.to_string(), spec.with_v_format(it)));
    let others = [
        ("key_ranges", spec.with_key_ranges(1)),
        ("key_indices", spec.with_key_lists(8, 1)),
        ("invariant", spec.with_invariant()),
        ("i8", spec.with_kv_dtype(DType::I8)),
        ("scales", scaled),
        ("q8_0", spec.with_k_format(KvFormat::Q8_0)),
    ];
    others.into_iter().map(|(name, spec)| (name.into(), spec)).chain(blocks)
}

#[test]
fn each_other_feature_is_refused_by_name_before_anything_is_compiled() {
    let runtime = Runtime::new(StaticShape::new());
    let one = Ladder::new([1]).unwrap();
    let buckets = BucketSet::builder(Bucket::new(1, 1, 1, 1)).decode(&one, &one).build().unwrap();
    for (name, spec) in other_specs() {
        let refusal = Err(Error::Unsupported(format!(
            "the spec has {name}, which simulator does not support"
        )));
        assert_eq!(Attention::new(&runtime, spec).map(drop), refusal);
        assert_eq!(runtime.warm_up([spec], &buckets, WarmUp::new()), refusal);
    }
    assert_eq!(runtime.device().compiles(), 0);
}

#[test]
fn a_model_that_chooses_its_keys_is_refused_when_it_is_loaded() {
    let runtime = Runtime::new(StaticShape::new());
    for (model_type, feature) in [("deepseek_v32", "key_indices"), ("deepseek_v4", "key_ranges")] {
        let model = Model::from_json(&format!(r#"{{"model_type": "{model_type}"}}"#)).unwrap();
        let refusal = model.check(&runtime, TokenLimits::new(8, 8).unwrap());
        assert!(matches!(refusal, Err(Error::Unsupported(why)) if why.contains(feature)));
    }
}
