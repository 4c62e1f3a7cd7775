//! How well the model predicts a text, which shows what a cache's format costs in quality.

use anyhow::{Result, ensure};
use heedful::{ModelCache, Spec};

use crate::llama::Llama;

/// The tokens of a pass, which bounds the memory that their logits take.
const PASS_TOKENS: usize = 256;

/// The perplexity of every token but the first, each given all before it. Every key and value is
/// read back from a cache in the formats of `spec`.
pub fn measure(model: &Llama, spec: Spec, text: &[u32]) -> Result<f64> {
    let (tokens, limit) = (text.len(), model.config.max_position_embeddings);
    ensure!(
        (2..=limit).contains(&tokens),
        "the text has {tokens} tokens, but must have from 2 to {limit}"
    );
    // One page holds it all.
    let layers = model.config.layers(spec.paged(tokens));
    let mut cache = ModelCache::new(heedful_candle::cpu::runtime()?, &layers, 1)?;

    let mut surprise = 0.0;
    for start in (0..tokens - 1).step_by(PASS_TOKENS) {
        let end = (start + PASS_TOKENS).min(tokens - 1);
        let (step, all) = (cache.step(&[(0, end - start)])?, Vec::from_iter(0..end - start));
        let logits = model.logits(step, &text[start..end], &all)?;
        for (logits, &next) in logits.iter().zip(&text[start + 1..]) {
            let chosen = f64::from(logits[next as usize]);
            surprise +=
                logits.iter().map(|&logit| (f64::from(logit) - chosen).exp()).sum::<f64>().ln();
        }
    }
    Ok((surprise / (tokens - 1) as f64).exp())
}
