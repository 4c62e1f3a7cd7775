//! How well the model predicts a text, which shows what a cache's format costs in quality.

use anyhow::{Result, ensure};
use heedful::{Attention, Batch, KvCache, KvLayout, Mask, Sequence, Spec};

use crate::llama::{Llama, Pass};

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
    let attention = Attention::new(heedful_candle::cpu::runtime()?, spec.paged(tokens))?;
    let cache = |_| KvCache::new(&attention, 1, KvLayout::TokenMajor);
    let mut caches =
        (0..model.config.num_hidden_layers).map(cache).collect::<Result<Vec<_>, _>>()?;

    let mut surprise = 0.0;
    for start in (0..tokens - 1).step_by(PASS_TOKENS) {
        let end = (start + PASS_TOKENS).min(tokens - 1);
        let positions = Vec::from_iter(start as i64..end as i64);
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(end - start, end), [0]);
        let pass = Pass {
            tokens: text[start..end].to_vec(),
            last_tokens: (0..end - start).collect(),
            append: attention.plan_append(&positions)?,
            plan: attention.plan(&batch, Mask::causal())?,
            positions,
        };
        for (logits, &next) in model.logits(pass, &mut caches)?.iter().zip(&text[start + 1..]) {
            let chosen = f64::from(logits[next as usize]);
            surprise +=
                logits.iter().map(|&logit| (f64::from(logit) - chosen).exp()).sum::<f64>().ln();
        }
    }
    Ok((surprise / (tokens - 1) as f64).exp())
}
