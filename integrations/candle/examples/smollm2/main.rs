//! Answers several prompts at once with SmolLM2, using continuous batching, merged prefill and
//! Heedful's paged cache.
//!
//! ```sh
//! cargo run --release --example smollm2 -- "What is the capital of France?" "Write a haiku."
//! ```

mod download;
mod engine;
mod llama;
mod transcript;

use std::{io, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::{Parser, builder::RangedU64ValueParser};
use tokenizers::Tokenizer;

use crate::{
    engine::{Engine, Pace},
    llama::Llama,
    transcript::Transcript,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SYSTEM_PROMPT: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// Answers several prompts at once with SmolLM2, greedily and in f32.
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
    let encode = |prompt: &String| {
        let text = if options.raw { prompt.clone() } else { chat(prompt) };
        Ok(tokenizer.encode(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    };
    let prompts = options.prompts.iter().map(encode).collect::<Result<Vec<_>>>()?;

    let model = Llama::load(&folder)?;
    let mut engine = Engine::new(&model, prompts, options.max_batch, options.max_tokens)?;
    let mut transcript = Transcript::new(&tokenizer, &options.prompts);
    while !engine.is_done() {
        transcript.extend(engine.step()?);
        if !options.json {
            transcript.stream(&mut io::stdout().lock())?;
        }
    }
    if options.json {
        println!("{}", serde_json::json!({ "tokens": transcript.tokens() }));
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
