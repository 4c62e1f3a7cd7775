//! A Llama-style decoder in f32. Candle does everything but attention and the cache.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, linear_no_bias, rms_norm, rotary_emb};
use heedful::{Cpu, Mask, Spec, Step, model::Layer};
use heedful_candle::cpu::{self, Lent};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    pub eos_token_id: Option<u32>,
    pub max_position_embeddings: usize,
    num_hidden_layers: usize,
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    hidden_act: String,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    rope_theta: Option<f32>,
    rope_scaling: Option<serde_json::Value>,
    /// Where transformers 5 writes the two fields above.
    rope_parameters: Option<Rope>,
}

#[derive(Deserialize)]
struct Rope {
    rope_theta: f32,
    rope_type: String,
}

impl Config {
    fn read(path: &Path) -> Result<Self> {
        let config: Self = serde_json::from_slice(&fs::read(path)?)?;
        let scales_rope = config.rope_scaling.is_some()
            || config.rope_parameters.as_ref().is_some_and(|rope| rope.rope_type != "default");
        let has_bias = config.attention_bias || config.mlp_bias;
        ensure!(
            config.model_type == "llama"
                && config.hidden_act == "silu"
                && !scales_rope
                && !has_bias,
            "this example runs only models like SmolLM2: llama with silu, no biases and plain RoPE"
        );
        heedful::limits::check_spec(&config.spec())?;
        Ok(config)
    }

    pub fn spec(&self) -> Spec {
        let head_dim = self.hidden_size / self.num_attention_heads.max(1);
        Spec::new(self.num_attention_heads, self.num_key_value_heads, head_dim, heedful::DType::F32)
    }

    /// Each layer's attention, with a cache as `spec` has it.
    pub fn layers(&self, spec: Spec) -> Vec<Layer> {
        vec![Layer::new(spec, Mask::causal()); self.num_hidden_layers]
    }

    fn rope_theta(&self) -> f32 {
        let nested = self.rope_parameters.as_ref().map(|rope| rope.rope_theta);
        nested.or(self.rope_theta).unwrap_or(10_000.0)
    }
}

pub struct Llama {
    pub config: Config,
    embedding: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

struct Block {
    attention_norm: RmsNorm,
    /// One product gives Q, K and V, which Heedful reads from it in place.
    qkv: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    pub fn load(folder: &Path) -> Result<Self> {
        let reading = |path: &Path| format!("reading {}", path.display());
        let path = folder.join("config.json");
        let config = Config::read(&path).with_context(|| reading(&path))?;
        let path = folder.join("model.safetensors");
        Self::from_file(config, &path).with_context(|| reading(&path))
    }

    fn from_file(config: Config, path: &Path) -> Result<Self> {
        let weights =
            VarBuilder::from_buffered_safetensors(fs::read(path)?, DType::F32, &Device::Cpu)?;
        let Config { vocab_size, hidden_size, .. } = config;
        let embedding =
            candle_nn::embedding(vocab_size, hidden_size, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(hidden_size, vocab_size, weights.pp("lm_head"))?
        };
        let layer = |index| Block::load(&config, &weights.pp("model.layers").pp(index));
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = rms_norm(hidden_size, config.rms_norm_eps, weights.pp("model.norm"))?;
        Ok(Self { config, embedding, layers, norm, head })
    }

    /// Runs a step on its `tokens`, and gives the logits that follow those at the `wanted` indices.
    pub fn logits(
        &self,
        mut step: Step<'_, Cpu>,
        tokens: &[u32],
        wanted: &[usize],
    ) -> Result<Vec<Vec<f32>>> {
        let rotation = self.rotation(step.positions())?;
        let mut x = self.embedding.forward(&Tensor::new(tokens, &Device::Cpu)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = (layer.attend(&x, self.config.spec(), &rotation, &mut step, index)? + x)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        step.finish()?;
        let last = Tensor::from_iter(wanted.iter().map(|&i| i as u32), &Device::Cpu)?;
        let logits = x.index_select(&last, 0)?.apply(&self.norm)?.apply(&self.head)?;
        Ok(logits.to_vec2()?)
    }

    /// RoPE's cosines and sines, each `[tokens, head_dim / 2]`.
    fn rotation(&self, positions: &[i64]) -> Result<[Tensor; 2]> {
        let (half, theta) = (self.config.spec().head_dim / 2, self.config.rope_theta());
        let frequencies =
            Vec::from_iter((0..half).map(|i| theta.powf(i as f32 / half as f32).recip()));
        let angles = positions.iter().flat_map(|&p| frequencies.iter().map(move |f| p as f32 * f));
        let angles = Tensor::from_vec(angles.collect(), (positions.len(), half), &Device::Cpu)?;
        Ok([angles.cos()?, angles.sin()?])
    }
}

impl Block {
    fn load(config: &Config, weights: &VarBuilder<'_>) -> Result<Self> {
        let Spec { q_heads, kv_heads, head_dim, .. } = config.spec();
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let linear = |name: &str, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name: &str| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        let projection = |name: &str, heads: usize| {
            weights.get((heads * head_dim, hidden), &format!("self_attn.{name}_proj.weight"))
        };
        let qkv =
            [projection("q", q_heads)?, projection("k", kv_heads)?, projection("v", kv_heads)?];
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            qkv: Linear::new(Tensor::cat(&qkv, 0)?, None),
            out: linear("self_attn.o_proj", q_heads * head_dim, hidden)?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", hidden, inner)?,
            up: linear("mlp.up_proj", hidden, inner)?,
            down: linear("mlp.down_proj", inner, hidden)?,
        })
    }

    fn attend(
        &self,
        x: &Tensor,
        Spec { q_heads, kv_heads, head_dim, .. }: Spec,
        [cos, sin]: &[Tensor; 2],
        step: &mut Step<'_, Cpu>,
        index: usize,
    ) -> Result<Tensor> {
        let (tokens, rotated_heads) = (x.dim(0)?, q_heads + kv_heads);
        let qkv =
            x.apply(&self.attention_norm)?.apply(&self.qkv)?.reshape((tokens, (), head_dim))?;
        let qk = qkv.narrow(1, 0, rotated_heads)?.unsqueeze(0)?.contiguous()?;
        let qk = rotary_emb::rope_thd(&qk, cos, sin)?.squeeze(0)?;
        let (q, k) = (qk.narrow(1, 0, q_heads)?, qk.narrow(1, q_heads, kv_heads)?);
        let v = qkv.narrow(1, rotated_heads, kv_heads)?;

        let [q, k, v] = [&q, &k, &v].map(Lent::new);
        let (q, k, v) = (q.view()?, k.view()?, v.view()?);
        let shape = (tokens, q_heads, head_dim);
        let out = cpu::new_tensor(shape, DType::F32, |out| step.attend(index, q, k, v, out))?;
        Ok(out.flatten_from(1)?.apply(&self.out)?)
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.apply(&self.mlp_norm)?;
        Ok((x.apply(&self.gate)?.silu()? * x.apply(&self.up)?)?.apply(&self.down)?)
    }
}
