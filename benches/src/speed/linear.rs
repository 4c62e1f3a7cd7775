//! The delta rule and its convolution as work to time.

use heedful::{
    Backend, DType, DeviceTensor, Result, Runtime, bail, ensure,
    limits::check_range,
    linear::{ConvSpec, DeltaSpec, StateBatch, StateSequence},
};
use heedful_conformance::{
    Comparison, HostTensor, compare_out,
    linear::{LinearCase, LinearPlan, LinearSpec},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{
    loaded::{LoadedWorkload, unplanned},
    sizes::{self, MAX_TENSOR_BYTES, one},
};
use crate::{
    from_json,
    linear::{LayerTensors, LinearInputs, LinearSizes},
    noise::{Noise, Row, download},
};

/// Sampling stops after this many parts of the output, or once the reference has had these tokens.
const MAX_SAMPLES: usize = 16;
const MAX_SAMPLED_TOKENS: usize = 4096;
/// A checked token's inputs and output, as the reference holds them.
const CHECK_BYTES_PER_TOKEN: u128 = 32 << 10;

/// A sequence with no more keys than new tokens starts afresh, and any other continues a state.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(super) struct LinearWork {
    #[serde(flatten)]
    spec: LinearSpec,
    pub layers: usize,
    pub seqs: Vec<[usize; 2]>,
}

impl LinearWork {
    pub fn new(spec: LinearSpec, layers: usize, seqs: Vec<[usize; 2]>) -> Result<Self> {
        spec.check()?;
        sizes::check(layers, &seqs)?;
        for (index, seq @ [tokens, keys]) in seqs.iter().enumerate() {
            ensure!(
                tokens <= keys,
                "seqs[{index}] is {seq:?}, but its keys must include the new tokens"
            );
        }
        let work = Self { spec, layers, seqs };
        check_range("the size of the tensors in bytes", work.tensor_bytes(), 0..=MAX_TENSOR_BYTES)?;
        Ok(work)
    }

    /// From a workload's keys, of which all but `layers` and `seqs` are the spec's.
    pub fn parse(operation: &Value, mut fields: Map<String, Value>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Sizes {
            #[serde(default = "one")]
            layers: usize,
            seqs: Vec<[usize; 2]>,
        }
        let sizes = ["layers", "seqs"].into_iter().filter_map(|key| fields.remove_entry(key));
        let Sizes { layers, seqs } = from_json(&sizes.collect())?;
        let (rule, conv) =
            (DeltaSpec::new(1, 1, 1, 1, DType::F32), ConvSpec::new(1, 1, DType::F32));
        let spec = match operation.as_str() {
            Some("delta_rule") => LinearSpec::Delta(with_options_of(rule, fields)?),
            Some("causal_conv") => LinearSpec::Conv(with_options_of(conv, fields)?),
            _ => {
                bail!("operation is {operation}, but must be attention, delta_rule or causal_conv")
            }
        };
        Self::new(spec, layers, seqs)
    }

    pub fn spec(&self) -> LinearSpec {
        self.spec
    }

    pub fn operations(&self) -> u64 {
        let LinearSizes { out, operations_per_output, .. } = LinearSizes::of(self.spec);
        self.tokens() as u64 * out.len() as u64 * operations_per_output as u64
    }

    /// A state counts once, though it is both read and written.
    pub fn bytes(&self) -> u64 {
        let busy = self.seqs.iter().filter(|[tokens, _]| *tokens > 0).count();
        LinearSizes::of(self.spec).layer_bytes(self.tokens(), busy) as u64
    }

    pub fn tensor_bytes(&self) -> u128 {
        self.layers as u128 * LinearSizes::of(self.spec).layer_bytes(self.tokens(), self.seqs.len())
    }

    pub fn host_bytes(&self) -> u128 {
        let out = LinearSizes::of(self.spec).out;
        let downloaded = out.bytes() + out.len() * size_of::<f32>();
        sizes::shape(&self.seqs).query_len as u128 * (CHECK_BYTES_PER_TOKEN + downloaded as u128)
    }

    pub fn case(&self) -> Result<LinearCase> {
        let lengths = Vec::from_iter(self.seqs.iter().map(|[tokens, _]| *tokens));
        let mut case = LinearInputs::new(self.spec).case(lengths)?;
        let (dtype, shape) = self.spec.states(self.seqs.len());
        let (noise, slot_len) = (Noise::normal(dtype, 0), shape[1..].iter().product::<usize>());
        let state = |index: usize| match self.seqs[index / slot_len] {
            [tokens, keys] if keys > tokens => noise.value(0, index),
            _ => 0.0,
        };
        case.state = Some(HostTensor::from_fn(dtype, &shape, state)?);
        Ok(case)
    }

    fn tokens(&self) -> usize {
        sizes::shape(&self.seqs).tokens
    }
}

/// A spec from `fields`. Its sizes and type are required, and its options default to `usual`'s.
fn with_options_of<S: Serialize + DeserializeOwned>(
    usual: S,
    mut fields: Map<String, Value>,
) -> Result<S> {
    for (key, value) in json!(usual).as_object().into_iter().flatten() {
        if !value.is_number() && key != "dtype" {
            fields.entry(key).or_insert(value.clone());
        }
    }
    from_json(&fields.into())
}

pub(super) struct LoadedLinear<D: Backend> {
    work: LinearWork,
    runtime: Runtime<D>,
    inputs: LinearInputs,
    batch: StateBatch,
    plan: Option<LinearPlan<D>>,
    layers: Vec<LayerTensors<D, DeviceTensor<D>>>,
}

impl<D: Backend> LoadedLinear<D> {
    pub fn new(runtime: &Runtime<D>, work: &LinearWork) -> Result<Self> {
        let (device, inputs) = (runtime.device(), LinearInputs::new(work.spec));
        let shape = |row: Row| [1, work.tokens(), row.heads, row.dim];
        let tensors = |layer| {
            inputs.layer(device, layer, work.seqs.len(), |row, noise| match noise {
                Some(noise) => noise.tensor(device, layer, &shape(row)),
                None => DeviceTensor::zeros(device, row.dtype, &shape(row)),
            })
        };
        let layers = (0..work.layers).map(tensors).collect::<Result<_>>()?;
        let sequence = |(slot, &[tokens, keys]): (usize, &[usize; 2])| match keys > tokens {
            true => StateSequence::new(tokens, slot),
            false => StateSequence::fresh(tokens, slot),
        };
        let batch = work.seqs.iter().enumerate().map(sequence).collect();
        let plan = Some(work.spec.plan(runtime, None, &batch)?);
        Ok(Self { work: work.clone(), runtime: runtime.clone(), inputs, batch, plan, layers })
    }
}

impl<D: Backend> LoadedWorkload for LoadedLinear<D> {
    fn plan(&mut self) -> Result<()> {
        self.plan = None;
        self.plan = Some(self.work.spec.plan(&self.runtime, None, &self.batch)?);
        Ok(())
    }

    fn run_layers(&mut self) -> Result<()> {
        let plan = self.plan.as_mut().ok_or_else(unplanned)?;
        for LayerTensors { by_token, weights, out, states } in &mut self.layers {
            let inputs = by_token.iter().chain(&*weights).map(DeviceTensor::view);
            self.inputs.run(plan, inputs, None, out.view_mut(), states.view_mut())?;
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(self.runtime.device().sync()?)
    }

    /// Takes two steps from zeros, so that the second's output shows what the first left behind.
    fn compare(&mut self) -> Result<Comparison> {
        let LinearWork { layers, ref seqs, .. } = self.work.clone();
        for layer in &mut self.layers {
            layer.states = self.inputs.sizes.pool(self.runtime.device(), seqs.len())?;
        }
        (0..2).try_for_each(|_| self.run())?;

        let (mut rng, row) = (fastrand::Rng::with_seed(0), self.inputs.sizes.out);
        let (mut actual, mut expected, mut sampled) = (Vec::new(), Vec::new(), 0);
        let busy = Vec::from_iter((0..seqs.len()).filter(|&seq| seqs[seq][0] > 0));
        for sample in 0..MAX_SAMPLES {
            let (layer, seq) = (layers - 1 - sample % layers, busy[rng.usize(..busy.len())]);
            let (first, [tokens, keys]) = (sizes::shape(&seqs[..seq]).tokens, seqs[seq]);
            let (own, heads) = (first..first + tokens, self.inputs.sizes.sample_heads(&mut rng));
            let history = own.clone().cycle().take(if keys > tokens { 2 * tokens } else { tokens });
            let history = Vec::from_iter(history.map(|token| (layer, token)));
            expected.extend(self.inputs.reference(layer, heads.clone(), &history, tokens)?);
            let out = &mut self.layers[layer].out;
            let rows =
                download(self.runtime.device(), out, own.start * row.len()..own.end * row.len())?;
            actual.extend(rows.chunks(row.len()).flat_map(|token| &token[row.span(&heads)]));
            sampled += history.len();
            if sampled >= MAX_SAMPLED_TOKENS {
                break;
            }
        }
        Ok(compare_out(row.dtype, &actual, &expected))
    }
}

#[cfg(test)]
mod tests {
    use heedful::{Cpu, Error};

    use super::*;

    fn work(operation: &str, options: Value) -> Result<LinearWork> {
        let mut fields = match operation {
            "causal_conv" => json!({"channels": 70, "width": 4}),
            _ => json!({"k_heads": 2, "v_heads": 4, "k_dim": 8, "v_dim": 5}),
        };
        (fields["dtype"], fields["layers"]) = (json!("f32"), json!(2));
        fields["seqs"] = json!([[20, 20], [0, 5], [1, 70], [4, 9]]);
        let fields = [fields, options].into_iter().flat_map(|it| it.as_object().cloned()).flatten();
        LinearWork::parse(&operation.into(), fields.collect())
    }

    fn load(work: &LinearWork) -> LoadedLinear<Cpu> {
        LoadedLinear::new(&Runtime::cpu().unwrap(), work).unwrap()
    }

    #[test]
    fn a_step_passes_with_any_options_and_so_does_its_case() {
        for (operation, options) in [
            ("delta_rule", json!({})),
            ("delta_rule", json!({"gate": "channel", "normalize_qk": true, "dtype": "bf16"})),
            ("delta_rule", json!({"gate": "none", "head_map": "tiled"})),
            ("delta_rule", json!({"beta": false, "state_order": "value_major"})),
            ("causal_conv", json!({})),
            ("causal_conv", json!({"bias": true, "silu": false, "width": 1, "dtype": "f16"})),
        ] {
            let work = work(operation, options).unwrap();
            load(&work).verify().unwrap();
            work.case().unwrap().with_expected().unwrap().verify(&Runtime::cpu().unwrap()).unwrap();
        }
    }

    #[test]
    fn a_decode_that_does_not_continue_its_state_fails() {
        for operation in ["delta_rule", "causal_conv"] {
            let mut step = load(&work(operation, json!({"seqs": [[1, 9]]})).unwrap());
            step.batch = StateBatch::from_iter([StateSequence::fresh(1, 0)]);
            assert!(matches!(step.verify(), Err(Error::SelfCheck(_))));
        }
    }

    #[test]
    fn work_is_counted_by_the_elements_of_the_states() {
        let rule = work("delta_rule", json!({})).unwrap();
        let token = 2 * 2 * 8 + 2 * 4 * 5 + 4 + 4;
        assert_eq!((rule.operations(), rule.bytes()), (25 * 6 * 160, 4 * (25 * token + 3 * 160)));
        let conv = work("causal_conv", json!({})).unwrap();
        assert_eq!((conv.operations(), conv.bytes()), (25 * 8 * 70, 4 * 70 * (50 + 3 * 3 + 4)));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (operation, options, named) in [
            ("mamba", json!({}), r#"operation is "mamba""#),
            ("delta_rule", json!({"k_dim": 257}), "k_dim is 257"),
            ("delta_rule", json!({"v_heads": null}), "missing field `v_heads`"),
            ("delta_rule", json!({"causal": true}), "unknown field `causal`"),
            ("delta_rule", json!({"gate": "all"}), "gate"),
            ("delta_rule", json!({"seqs": [[2, 1]]}), "seqs[0] is [2, 1]"),
            ("causal_conv", json!({"layers": 0}), "layers is 0"),
        ] {
            let message = work(operation, options).unwrap_err().to_string();
            assert!(message.contains(named), "{message}");
        }
    }
}
