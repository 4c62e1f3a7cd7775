//! A model is refused when it is loaded if, and only if, serving it could fail later.

use heedful::{
    Attention, Batch, DType, Error, Mask, Runtime, Sequence, Spec,
    backend::Phase::{self, Decode, Prefill},
    model::{Layer, Model, TokenLimits},
};
use heedful_static_shape::StaticShape;

const MISTRAL: &str = r#"{"model_type": "mistral"}"#;

fn lacking(phases: &[Phase]) -> Runtime<StaticShape> {
    Runtime::new(phases.iter().copied().fold(StaticShape::new(), StaticShape::without_windows))
}

/// The reason why the model is refused, if it is.
fn refusal(model: &Model, phases: &[Phase], input: usize, total: usize) -> Option<String> {
    match model.check(&lacking(phases), TokenLimits::new(input, total).unwrap()) {
        Ok(()) => None,
        Err(Error::Unsupported(reason)) => Some(reason),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_lack_in_prefill_limits_the_prompt_alone() {
    let model = Model::from_json(MISTRAL).unwrap();
    assert_eq!(refusal(&model, &[Prefill], 4096, 100_000), None);
    assert_eq!(
        refusal(&model, &[Prefill], 4097, 100_000).unwrap(),
        "max_input_tokens is 4097, but must be at most 4096 for layer 0: this device has no \
         windows or chunks in prefill"
    );
}

#[test]
fn a_lack_in_decode_limits_the_total_even_if_prompts_are_short() {
    let model = Model::from_json(MISTRAL).unwrap();
    assert_eq!(refusal(&model, &[Decode], 16, 4096), None);
    let reason = refusal(&model, &[Decode], 16, 4097).unwrap();
    assert!(reason.starts_with("max_total_tokens is 4097, but must be at most 4096"), "{reason}");
}

#[test]
fn the_narrowest_layer_sets_both_limits() {
    let layer = |mask| Layer::new(Spec::new(1, 1, 8, DType::F32), mask);
    let masks = [Mask::causal(), Mask::sliding_window(64), Mask::causal().with_chunk(32)];
    let reason = refusal(&Model::new(masks.map(layer)).unwrap(), &[Prefill, Decode], 100, 200);
    let reason = reason.unwrap();
    assert!(reason.contains("max_input_tokens is 100, but must be at most 32 for layer 2"));
    assert!(reason.contains("max_total_tokens is 200, but must be at most 32 for layer 2"));
}

#[test]
fn an_encoder_needs_nothing_of_decode() {
    let model = Model::from_json(r#"{"model_type": "modernbert"}"#).unwrap();
    assert_eq!(refusal(&model, &[Decode], 8192, 8192), None);
    assert!(refusal(&model, &[Prefill], 8192, 8192).unwrap().contains("at most 65 for layer 1"));
}

#[test]
fn the_check_agrees_with_planning_every_step_within_the_limits() {
    let spec = Spec::new(1, 1, 8, DType::F32);
    let masks = [
        Mask::causal(),
        Mask::sliding_window(1),
        Mask::sliding_window(4),
        Mask::causal().with_chunk(5),
        Mask::sliding_window(6).with_chunk(3),
        Mask::causal().with_window_right(1),
        Mask::full().with_window_left(5).with_window_right(2),
    ];
    let limits = (1..9).flat_map(|total| (1..=total).map(move |input| (input, total)));
    for (mask, phases) in masks.into_iter().flat_map(|m| [(m, [Prefill]), (m, [Decode])]) {
        let model = Model::new([Layer::new(spec, mask)]).unwrap();
        let attention = Attention::new(&lacking(&phases), spec).unwrap();
        let plans = |new, keys| attention.plan(&Batch::from_iter([Sequence::new(new, keys)]), mask);
        for (input, total) in limits.clone() {
            let prefills = (1..=input).all(|keys| plans(keys, keys).is_ok());
            let decodes = !mask.causal || (1..=total).all(|keys| plans(1, keys).is_ok());
            let reason = refusal(&model, &phases, input, total);
            assert_eq!(
                reason.is_none(),
                prefills && decodes,
                "{mask:?} {phases:?} {input} {total}"
            );
        }
    }
}
