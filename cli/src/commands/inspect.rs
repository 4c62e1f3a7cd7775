//! `heedful inspect`: each layer's attention in a model, and whether the device can serve it.

use std::path::PathBuf;

use comfy_table::Cell;
use heedful::{
    Mask,
    limits::MAX_KEYS,
    model::{Layer, Model, TokenLimits},
};
use serde_json::{Value, json};

use crate::{Options, device, failure::Outcome, output};

/// A decoder is checked with a cache in pages of this size, the commonest in serving engines.
const PAGE_SIZE: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A model's config.json, or the folder that holds it
    #[arg(value_name = "CONFIG.json")]
    config: PathBuf,
    /// The longest prompt to serve [default: the total]
    #[arg(long, value_name = "N")]
    max_input_tokens: Option<usize>,
    /// The longest prompt and output together [default: the model's own limit]
    #[arg(long, value_name = "N")]
    max_total_tokens: Option<usize>,
}

fn check(model: &Model, limits: TokenLimits, options: &Options) -> Outcome {
    let served = match model.is_encoder() {
        true => model.clone(),
        false => model.map_specs(|spec| spec.paged(PAGE_SIZE))?,
    };
    Ok(served.check(&device::open(options)?, limits)?)
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let model = Model::read(&args.config)?;
    let own_limit = model.max_positions().unwrap_or(MAX_KEYS);
    let default_total = own_limit.max(args.max_input_tokens.unwrap_or(0)).min(MAX_KEYS);
    let total = args.max_total_tokens.unwrap_or(default_total);
    let limits = TokenLimits::new(args.max_input_tokens.unwrap_or(total), total)?;
    model.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));

    // The layers are worth seeing even if the device is missing, or cannot serve them.
    let verdict = check(&model, limits, options);
    if options.json {
        output::json(&json!({
            "model_type": model.model_type(),
            "encoder": model.is_encoder(),
            "kinds": model.kinds().len(),
            "layers": Vec::from_iter(model.layers().iter().map(to_json)),
            "notes": model.notes(),
            "device": options.device.to_string(),
            "max_input_tokens": limits.max_input_tokens(),
            "max_total_tokens": limits.max_total_tokens(),
            "servable": verdict.is_ok(),
            "reason": verdict.as_ref().err().map(|failure| &failure.message),
        }));
    } else {
        print_layers(&model);
        if verdict.is_ok() {
            let (device, input) = (options.device, limits.max_input_tokens());
            output::line(format_args!(
                "\n{device} can serve it, with prompts of up to {input} tokens and {total} in all."
            ));
        }
    }
    verdict
}

fn to_json(layer: &Layer) -> Value {
    let Layer { spec, mask, .. } = layer;
    json!({
        "q_heads": spec.q_heads,
        "kv_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "v_head_dim": spec.v_head_dim,
        "dtype": spec.dtype.name(),
        "causal": mask.causal,
        "window_left": mask.window_left,
        "window_right": mask.window_right,
        "chunk": mask.chunk,
        "scale": layer.scale,
        "softcap": layer.softcap,
        "sinks": spec.sinks,
        "alibi": spec.alibi,
    })
}

fn print_layers(model: &Model) {
    let layers = model.layers();
    output::line(format_args!(
        "{}: {} of {} in {}, with {} a step\n",
        model.model_type().unwrap_or("unnamed"),
        if model.is_encoder() { "an encoder" } else { "a decoder" },
        counted(layers.len(), "layer"),
        layers[0].spec.dtype,
        counted(model.kinds().len(), "plan"),
    ));
    let firsts = (0..layers.len()).filter(|&index| !layers[..index].contains(&layers[index]));
    let rows = firsts.map(|first| {
        let Layer { spec, mask, scale, softcap, .. } = layers[first];
        let alike = Vec::from_iter((0..layers.len()).filter(|&i| layers[i] == layers[first]));
        let features = [
            softcap.map(|softcap| format!("softcap {softcap}")),
            spec.sinks.then(|| "sinks".into()),
            spec.alibi.then(|| "ALiBi".into()),
        ];
        let words = [index_list(&alike), describe(&mask), listed(features)];
        let sizes = [spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim];
        let numbers = sizes.map(Cell::new).into_iter().chain([Cell::new(format!("{scale:.6}"))]);
        words.map(Cell::new).into_iter().chain(numbers).collect()
    });
    let header =
        ["layers", "mask", "features", "q heads", "kv heads", "head dim", "v head dim", "scale"];
    output::table(&header, 3, rows);
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn listed<const N: usize>(parts: [Option<String>; N]) -> String {
    let parts = Vec::from_iter(parts.into_iter().flatten());
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

fn describe(mask: &Mask) -> String {
    let left = |keys: usize| match mask.causal {
        true => format!("last {} keys", keys + 1),
        false => format!("{keys} keys back"),
    };
    listed([
        Some(if mask.causal { "causal" } else { "bidirectional" }.into()),
        mask.window_left.map(left),
        mask.window_right.map(|keys| format!("{keys} ahead")),
        mask.chunk.map(|positions| format!("chunks of {positions}")),
    ])
}

/// Rising indices as ranges, such as `0-4, 6`, with a few to a line.
fn index_list(indices: &[usize]) -> String {
    let ranges = Vec::from_iter(indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }));
    Vec::from_iter(ranges.chunks(6).map(|line| line.join(", "))).join(",\n")
}
