//! `heedful inspect`: each layer's attention in a model, and whether the device can serve it.

use std::path::PathBuf;

use heedful::{
    Mask,
    limits::MAX_KEYS,
    linear::Gate,
    model::{Layer, LinearLayers, Model, TokenLimits},
};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{Options, device, failure::Outcome, model, output};

#[derive(clap::Args)]
pub struct Args {
    /// A model's config.json, or the folder that holds it
    #[arg(value_name = "CONFIG.json")]
    model: PathBuf,
    /// Read a config of an unknown model_type by the rules of this one, such as llama
    #[arg(long, value_name = "MODEL_TYPE", requires = "model")]
    family: Option<String>,
    /// Show DeepSeek-like layers in the latent form that engines decode with, not expanded
    #[arg(long)]
    latent: bool,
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
        false => model.map_specs(|spec| spec.paged(model::PAGE_SIZE))?,
    };
    let runtime = device::open(options)?;
    served.check(&runtime, limits)?;
    Ok(model.linear().map_or(Ok(()), |layers| layers.check(&runtime))?)
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let expanded = model::read(&args.model, args.family.as_deref())?;
    let latent = expanded.has_latent_form().then(|| expanded.latent());
    if args.latent && latent.is_none() {
        output::note("note: --latent changes nothing, since no layer has another form");
    }
    let model = latent.as_ref().filter(|_| args.latent).unwrap_or(&expanded);
    let latent_bytes = latent.as_ref().map(Model::cache_bytes_per_token);
    let own_limit = model.max_positions().unwrap_or(MAX_KEYS);
    let default_total = own_limit.max(args.max_input_tokens.unwrap_or(0)).min(MAX_KEYS);
    let total = args.max_total_tokens.unwrap_or(default_total);
    let limits = TokenLimits::new(args.max_input_tokens.unwrap_or(total), total)?;

    // The layers are worth seeing even if the device is missing, or cannot serve them.
    let verdict = check(model, limits, options);
    if options.json {
        output::json(&json!({
            "model_type": model.model_type(),
            "encoder": model.is_encoder(),
            "kinds": model.kinds().len(),
            "layers": Vec::from_iter(model.layer_indices().iter().zip(model.layers()).map(to_json)),
            "cache_bytes_per_token": model.cache_bytes_per_token(),
            "latent_cache_bytes_per_token": latent_bytes,
            "linear_layers": model.linear().map(linear_to_json).unwrap_or_default(),
            "state_bytes_per_sequence": model.linear().map_or(0, state_bytes),
            "notes": model.notes(),
            "device": options.device.to_string(),
            "max_input_tokens": limits.max_input_tokens(),
            "max_total_tokens": limits.max_total_tokens(),
            "servable": verdict.is_ok(),
            "reason": verdict.as_ref().err().map(|failure| &failure.message),
        }));
    } else {
        print_layers(model);
        print_cache(model, latent_bytes.filter(|_| !args.latent));
        model.linear().into_iter().for_each(print_linear);
        if verdict.is_ok() {
            let (device, input) = (options.device, limits.max_input_tokens());
            output::line(format_args!(
                "\n{device} can serve it, with prompts of up to {input} tokens and {total} in all."
            ));
        }
    }
    verdict
}

fn to_json((index, layer): (&usize, &Layer)) -> Value {
    let Layer { spec, mask, .. } = layer;
    let lists = if layer.list_for_each_kv_head { spec.kv_heads } else { 1 };
    let mut fields = json!({
        "index": index,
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
        "key_lists": spec.key_lists.map(|size| {
            json!({"count": size.entries, "index_block": size.index_block, "lists_per_token": lists})
        }),
        "compressed": layer.compressed.map(|keys| json!({"rate": keys.rate, "listed": keys.listed})),
        "image_spans": layer.image_spans,
        "latent": layer.latent,
        "shares_cache": layer.shares_cache,
        "cache_bytes_per_token": layer.cache_bytes_per_token(),
        "lasting_bytes_per_token": layer.lasting_bytes_per_token(),
    });
    if spec.bias {
        fields["bias"] = true.into();
    }
    fields
}

fn state_bytes(linear: &LinearLayers) -> usize {
    linear.indices.len() * linear.state_bytes()
}

fn linear_to_json(linear: &LinearLayers) -> Vec<Value> {
    let layer = |&index: &usize| {
        let mut fields = json!(linear.rule);
        (fields["index"], fields["operation"]) = (index.into(), "delta_rule".into());
        (fields["conv"], fields["state_bytes"]) = (json!(linear.conv), linear.state_bytes().into());
        fields
    };
    linear.indices.iter().map(layer).collect()
}

fn print_linear(linear @ LinearLayers { indices, conv, rule }: &LinearLayers) {
    output::line(format_args!(
        "\nIt also has {} of linear attention: a convolution, and the gated delta rule.\n",
        counted(indices.len(), "layer")
    ));
    let gate = if rule.gate == Gate::Channel { "each channel" } else { "each head" };
    let sizes =
        [rule.k_heads, rule.v_heads, rule.k_dim, rule.v_dim, conv.width, linear.state_bytes()];
    let row = [index_list(indices), gate.into()].into_iter().chain(sizes.map(|it| it.to_string()));
    let header =
        ["layers", "gate", "k heads", "v heads", "k dim", "v dim", "conv width", "state bytes"];
    output::table(&header, 2, [row]);
    output::line(format_args!(
        "\nTheir states take {} bytes a sequence, however long it is.",
        state_bytes(linear)
    ));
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
        let layer @ Layer { spec, mask, scale, .. } = &layers[first];
        let alike =
            layers.iter().positions(|other| other == layer).map(|i| model.layer_indices()[i]);
        let words = [index_list(&alike.collect_vec()), describe(mask), features(layer)];
        let sizes = [spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim];
        words.into_iter().chain(sizes.map(|size| size.to_string())).chain([format!("{scale:.6}")])
    });
    let header =
        ["layers", "mask", "features", "q heads", "kv heads", "head dim", "v head dim", "scale"];
    output::table(&header, 3, rows);
}

fn features(layer: &Layer) -> String {
    let lists = layer.spec.key_lists.map(|lists| {
        let whose = if layer.list_for_each_kv_head { " a KV head" } else { "" };
        match lists.index_block {
            1 => format!("{} listed keys{whose}", lists.entries),
            keys => format!("{} listed blocks of {keys}{whose}", lists.entries),
        }
    });
    let compressed = layer.compressed.map(|keys| {
        let listed = keys.listed.map_or("all".into(), |entries| format!("{entries} listed"));
        format!("{listed} keys compressed {} to 1", keys.rate)
    });
    listed([
        layer.softcap.map(|softcap| format!("softcap {softcap}")),
        layer.spec.sinks.then(|| "sinks".into()),
        layer.spec.alibi.then(|| "ALiBi".into()),
        layer.spec.bias.then(|| "bias".into()),
        layer.latent.then(|| "V within K".into()),
        lists,
        compressed,
        layer.image_spans.then(|| "image spans".into()),
        layer.shares_cache.then(|| "an earlier layer's cache".into()),
    ])
}

/// `latent_bytes` is given if the model has a latent form that is not the one shown.
fn print_cache(model: &Model, latent_bytes: Option<usize>) {
    if model.is_encoder() {
        return;
    }
    let all = model.cache_bytes_per_token();
    let mut line = format!("\nThe cache takes {all} bytes a token");
    let lasting: usize = model.layers().iter().map(Layer::lasting_bytes_per_token).sum();
    if lasting < all {
        line += &format!(", and {lasting} once the token has left every window");
    }
    if let Some(bytes) = latent_bytes {
        line += &format!(", or {bytes} in the latent form (--latent)");
    }
    output::line(format_args!("{line}."));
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
    ranges.chunks(6).map(|line| line.join(", ")).join(",\n")
}
