//! Answers several prompts at once with SmolLM2, using continuous batching, merged prefill and
//! Heedful's paged cache.
//!
//! ```sh
//! cargo run --release --example smollm2 -- "What is the capital of France?" "Write a haiku."
//! cargo run --release --example smollm2 -- --samples 4 --kv-dtype q8_0 "Name a colour."
//! ```

mod download;
mod engine;
mod llama;
mod perplexity;
mod sampler;
mod transcript;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, builder::RangedU64ValueParser};
use heedful::{KvType, KvTypes};
use tokenizers::Tokenizer;

use crate::{
    engine::{Engine, Pace, Settings},
    llama::Llama,
    transcript::Transcript,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SYSTEM_PROMPT: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// Answers several prompts at once with SmolLM2, in f32.
#[derive(Parser)]
struct Options {
    /// What to ask.
    #[arg(default_values = [
        "What is the capital of France?",
        "Write a haiku about autumn.",
        "Explain in two sentences why the sky is blue.",
    ])]
    prompts: Vec<String>,
    /// A folder with config.json, model.safetensors and tokenizer.json, in place of a download.
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// The most tokens in an answer.
    #[arg(long, default_value_t = 64, value_parser = count(1 << 20))]
    max_tokens: usize,
    /// The most prompts in progress at once. The next one starts as soon as one ends.
    #[arg(long, default_value_t = 8, value_parser = count(256))]
    max_batch: usize,
    /// How many answers to give to each prompt. They share its pages in the cache.
    #[arg(long, default_value_t = 1, value_parser = count(64))]
    samples: usize,
    /// 0 takes the likeliest token [default: 0 for one sample, and 0.8 for more]
    #[arg(long)]
    temperature: Option<f32>,
    /// The same seed gives the same samples.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How the cache stores keys and values: f32, f16, bf16, f8e4m3, f8e4m3-scaled, i8, q8_0 or q4_0.
    #[arg(long, default_value = "f32")]
    kv_dtype: KvType,
    /// How it stores values, if not as keys.
    #[arg(long)]
    v_dtype: Option<KvType>,
    /// Print the model's perplexity on the text in this file, in place of answering.
    #[arg(long, value_name = "FILE", conflicts_with = "prompts")]
    perplexity: Option<PathBuf>,
    /// Continue each prompt as it is, without the chat template.
    #[arg(long)]
    raw: bool,
    /// Print each answer's token ids as JSON, in place of streaming text.
    #[arg(long)]
    json: bool,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let folder = options.model.clone().map_or_else(|| download::model(DEFAULT_MODEL), Ok)?;
    let path = folder.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&path)
        .map_err(|error| anyhow!(error))
        .with_context(|| format!("reading {}", path.display()))?;
    let encode = |text: String| -> Result<_> {
        Ok(tokenizer.encode(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    };
    let model = Llama::load(&folder)?;
    let types = KvTypes { k: options.kv_dtype, v: options.v_dtype.unwrap_or(options.kv_dtype) };
    let spec = types.apply(model.config.spec());

    if let Some(path) = &options.perplexity {
        let text =
            fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
        let text = encode(text)?;
        let perplexity = perplexity::measure(&model, spec, &text)?;
        println!("{}", serde_json::json!({ "tokens": text.len(), "perplexity": perplexity }));
        return Ok(());
    }

    let Options { max_batch, max_tokens, samples, seed, .. } = options;
    let temperature = options.temperature.unwrap_or(if samples == 1 { 0.0 } else { 0.8 });
    ensure!(
        (0.0..=100.0).contains(&temperature),
        "--temperature is {temperature}, but must be from 0 to 100"
    );
    let prompt = |prompt: &String| encode(if options.raw { prompt.clone() } else { chat(prompt) });
    let prompts = options.prompts.iter().map(prompt).collect::<Result<_>>()?;
    let settings = Settings { max_batch, max_tokens, samples, temperature, seed };
    let mut engine = Engine::new(&model, spec, prompts, settings)?;
    let mut transcript = Transcript::default();
    while !engine.is_done() {
        engine.step()?;
        if !options.json {
            transcript.stream(&tokenizer, &options.prompts, &engine.answers)?;
        }
    }
    if options.json {
        let tokens = Vec::from_iter(engine.answers.iter().map(|answer| &answer.tokens));
        println!("{}", serde_json::json!({ "tokens": tokens }));
    }

    for (phase, Pace { tokens, time }) in [("prefill", engine.prefill), ("decode", engine.decode)] {
        let rate = tokens as f64 / time.as_secs_f64().max(f64::MIN_POSITIVE);
        eprintln!("{phase}: {tokens} tokens in {time:.2?}, {rate:.1} tokens a second");
    }
    let runtime = heedful_candle::cpu::runtime()?;
    let (all, late) = (runtime.stats().misses, runtime.compiles_after_warm_up());
    eprintln!("compiles: {all}, of which {late} after warm-up");
    Ok(())
}

/// SmolLM2's chat template, for one question.
fn chat(prompt: &str) -> String {
    format!(
        "<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n\
         <|im_start|>user\n{prompt}<|im_end|>\n\
         <|im_start|>assistant\n"
    )
}
