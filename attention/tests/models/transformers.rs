//! Compares with what transformers ran, as `scripts/model_fixtures.py` recorded it.

use std::collections::BTreeMap;

use heedful::model::{Layer, Model};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
struct Recording {
    keys: i64,
    probes: Vec<i64>,
    models: BTreeMap<String, Outcome>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Outcome {
    Refused { refused: String },
    Ran { positions: Option<usize>, indices: Vec<usize>, order: Vec<usize>, layers: Vec<Seen> },
}

#[derive(Deserialize)]
struct Seen {
    heads: [usize; 2],
    dims: [usize; 2],
    scale: f32,
    softcap: Option<f32>,
    sinks: bool,
    slopes: Option<Vec<f32>>,
    /// The start and the end of the keys that a query sees at each probe, unless the layer makes a
    /// mask of its own.
    visible: Option<Vec<[i64; 2]>>,
    /// A list's entries, and the keys of each.
    lists: Option<[usize; 2]>,
    compressed: Option<(usize, Option<usize>)>,
}

#[test]
fn every_config_gives_the_attention_that_transformers_runs() {
    let configs: BTreeMap<String, Value> =
        serde_json::from_str(include_str!("configs.json")).unwrap();
    let recording: Recording = serde_json::from_str(include_str!("transformers.json")).unwrap();
    assert!(configs.keys().eq(recording.models.keys()), "run scripts/model_fixtures.py");

    for (name, config) in &configs {
        let model = Model::from_json(&config.to_string());
        match &recording.models[name] {
            Outcome::Refused { refused } => assert!(model.is_err(), "{name} raises {refused}"),
            Outcome::Ran { positions, indices, order, layers } => {
                let model = model.unwrap_or_else(|error| panic!("{name}: {error}"));
                assert_eq!(model.max_positions(), *positions, "{name}");
                assert_eq!(model.layer_indices(), indices, "{name}");
                for (index, (layer, &seen)) in model.layers().iter().zip(order).enumerate() {
                    compare(layer, &layers[seen], &recording, &format!("{name}, layer {index}"));
                }
            }
        }
    }
}

fn compare(layer: &Layer, seen: &Seen, recording: &Recording, place: &str) {
    let spec = layer.spec;
    assert_eq!([spec.q_heads, spec.kv_heads], seen.heads, "{place}");
    assert_eq!([spec.head_dim, spec.v_head_dim], seen.dims, "{place}");
    assert_eq!((layer.softcap, spec.sinks), (seen.softcap, seen.sinks), "{place}");

    let visible = recording.probes.iter().map(|&query| {
        let keys = layer.mask.visible_positions(query);
        [keys.start.max(0), keys.end.min(recording.keys)]
    });
    match &seen.visible {
        Some(theirs) => assert_eq!(&Vec::from_iter(visible), theirs, "{place}"),
        None => assert!(seen.lists.is_some() || seen.compressed.is_some(), "{place}"),
    }
    let lists = spec.key_lists.map(|lists| [lists.entries, lists.index_block]);
    let compressed = layer.compressed.map(|entries| (entries.rate, entries.listed));
    assert_eq!((lists, compressed), (seen.lists, seen.compressed), "{place}");

    let ours = Vec::from_iter(layer.alibi_slopes().into_iter().flatten().chain([layer.scale]));
    let theirs = Vec::from_iter(seen.slopes.iter().flatten().chain([&seen.scale]));
    let is_close = |(a, &b): (&f32, &&f32)| (a - b).abs() <= 1e-6 * b;
    assert!(
        ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close),
        "{place}: the slopes and scale are {ours:?}, not {theirs:?}"
    );
}
