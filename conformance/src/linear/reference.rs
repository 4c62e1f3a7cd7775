//! Both operators as their definitions read, in f64.

use heedful::{
    Result,
    linear::{ConvSpec, DeltaSpec},
};

use super::{ConvTensors, DeltaTensors, LinearCase, LinearSpec, LinearTensors};
use crate::HostTensor;

impl LinearCase {
    /// The exact output and the exact final states, each in the order of its tensor.
    ///
    /// Fails if the case's tensors do not agree.
    pub fn reference(&self) -> Result<[Vec<f64>; 2]> {
        let spec = self.spec()?;
        let size: usize = spec.states(1).1.iter().product();
        let zeros = || vec![0.0; self.lengths.len() * size];
        let mut states = self.state.as_ref().map_or_else(zeros, all);
        let (mut out, mut tokens) = (Vec::new(), 0..);
        for (seq, &length) in self.lengths.iter().enumerate() {
            let state = &mut states[seq * size..][..size];
            for token in tokens.by_ref().take(length) {
                match (&self.layer, &spec) {
                    (LinearTensors::Delta(tensors), LinearSpec::Delta(spec)) => {
                        for (head, state) in state.chunks_mut(spec.k_dim * spec.v_dim).enumerate() {
                            out.extend(delta_rule(spec, tensors, token, head, state));
                        }
                    }
                    (LinearTensors::Conv(tensors), LinearSpec::Conv(spec)) => {
                        out.extend(convolution(spec, tensors, token, state));
                    }
                    _ => unreachable!("the spec is the layer's"),
                }
            }
        }
        Ok([out, states])
    }
}

/// Takes one head's state, `[k_dim, v_dim]`, through one token, and gives that token's output.
fn delta_rule(
    spec: &DeltaSpec,
    tensors: &DeltaTensors,
    token: usize,
    head: usize,
    state: &mut [f64],
) -> Vec<f64> {
    let [q, k] = [&tensors.q, &tensors.k].map(|tensor| {
        let x = row(tensor, token * spec.k_heads + spec.key_head(head));
        let squares: f64 = x.iter().map(|x| x * x).sum();
        let length = if spec.normalize_qk { (squares + 1e-6).sqrt() } else { 1.0 };
        Vec::from_iter(x.iter().map(|x| x / length))
    });
    let mut u = row(&tensors.v, token * spec.v_heads + head);
    if let Some(g) = &tensors.g {
        let gates = row(g, token * spec.v_heads + head);
        for (row, g) in state.chunks_mut(spec.v_dim).zip(gates.iter().cycle()) {
            let decay = g.exp();
            row.iter_mut().for_each(|s| *s *= decay);
        }
    }
    if let Some(beta) = &tensors.beta {
        let beta = row(beta, token)[head];
        u.iter_mut().zip(read(state, &k)).for_each(|(u, known)| *u = beta * (*u - known));
    }
    for (row, k) in state.chunks_mut(spec.v_dim).zip(k) {
        row.iter_mut().zip(&u).for_each(|(s, u)| *s += k * u);
    }
    let scale = tensors.scale.map_or((spec.k_dim as f64).sqrt().recip(), f64::from);
    read(state, &q).into_iter().map(|x| scale * x).collect()
}

/// `S^T key`.
fn read(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; state.len() / key.len()];
    for (row, key) in state.chunks(sums.len()).zip(key) {
        sums.iter_mut().zip(row).for_each(|(sum, s)| *sum += key * s);
    }
    sums
}

/// Takes a state, `[width - 1, channels]`, through one token, and gives that token's output.
fn convolution(
    spec: &ConvSpec,
    tensors: &ConvTensors,
    token: usize,
    state: &mut [f64],
) -> Vec<f64> {
    let window = [state, &row(&tensors.x, token)[..]].concat();
    state.copy_from_slice(&window[spec.channels..]);
    let biases = tensors.bias.as_ref().map_or_else(|| vec![0.0; spec.channels], all);
    let output = |(channel, bias): (usize, f64)| {
        let taps =
            tensors.weight.values(channel).zip(window[channel..].iter().step_by(spec.channels));
        let y = bias + taps.map(|(weight, x)| f64::from(weight) * x).sum::<f64>();
        if spec.silu { y / (1.0 + (-y).exp()) } else { y }
    };
    biases.into_iter().enumerate().map(output).collect()
}

fn row(tensor: &HostTensor, index: usize) -> Vec<f64> {
    tensor.values(index).map(f64::from).collect()
}

fn all(tensor: &HostTensor) -> Vec<f64> {
    tensor.to_f32().into_iter().map(f64::from).collect()
}
