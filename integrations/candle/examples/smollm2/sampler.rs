//! Chooses each next token of one answer.

pub struct Sampler {
    temperature: f32,
    rng: fastrand::Rng,
}

impl Sampler {
    /// At a `temperature` of 0 it takes the likeliest token.
    pub fn new(temperature: f32, seed: u64) -> Self {
        Self { temperature, rng: fastrand::Rng::with_seed(seed) }
    }

    /// The largest logit under Gumbel noise is a draw from their softmax.
    pub fn choose(&mut self, logits: &[f32]) -> u32 {
        let mut noise =
            || -self.temperature * (-self.rng.f64().max(f64::MIN_POSITIVE).ln()).ln() as f32;
        let scores = logits.iter().map(|logit| logit + noise());
        (0..).zip(scores).max_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(token, _)| token)
    }
}
