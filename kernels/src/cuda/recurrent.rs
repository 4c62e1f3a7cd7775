//! The delta rule and its convolution, each of which is one launch.
//!
//! The table's address and the grid are fixed by the bucket, so a captured graph serves any batch.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    Device, DeviceError, Launch, Memory, View, ViewMut,
    cuda::{CudaMemory, CudaSource},
};
use heedful_shaders::cuda as shaders;

use super::{
    params::{Input, Layout, no_memory, read_only},
    records::indexed,
    source::{Prelude, THREADS},
    stored::type_name,
};
use crate::{
    Bucket, CheckedStateBatch, Compiled, ConvArgs, ConvSpec, DType, DeltaArgs, DeltaSpec, Gate,
    HeadMap, KernelKey, Operand, Operator, OperatorKernels, OperatorPlan, Operators, Role,
    StateOrder,
    linear::items::{CONV_TILE, WHOLE_SEQUENCE, fill_table, table_bytes},
};

const MAX_INPUTS: usize = 5;

pub fn operators<D: Device<Source = CudaSource, Memory = CudaMemory>>() -> Operators<D> {
    Operators::new().with::<DeltaSpec>(OnCuda).with::<ConvSpec>(OnCuda)
}

/// What the plan needs of an operator.
trait Recurrent: Operator<Batch = CheckedStateBatch> {
    /// The tokens of an item.
    const TILE: usize;

    fn source(&self) -> CudaSource;

    /// The blocks that share an item.
    fn blocks(&self) -> usize;

    fn tensors<'a>(&self, args: Self::Args<'a, CudaMemory>) -> Tensors<'a>;
}

/// Either operator's arguments. The inputs are in its kernel's order, which has no more of them.
struct Tensors<'a> {
    inputs: [Option<(&'static str, DType, Option<Input<'a>>)>; MAX_INPUTS],
    initial: Option<Input<'a>>,
    out: Operand<ViewMut<'a, CudaMemory>>,
    states: Option<Operand<ViewMut<'a, CudaMemory>>>,
    /// Those of the output and of the states.
    dtypes: [DType; 2],
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    inputs: [Layout; MAX_INPUTS],
    out: Layout,
    start: Layout,
    states: Layout,
    scale: f32,
    has_initial: u32,
}

impl Tensors<'_> {
    fn params(&self) -> Result<Params, DeviceError> {
        let ([dtype, state_dtype], mut inputs) = (self.dtypes, [Layout::default(); MAX_INPUTS]);
        for (layout, &(name, dtype, input)) in inputs.iter_mut().zip(self.inputs.iter().flatten()) {
            *layout = Layout::if_given(name, dtype, input)?;
        }
        let states = self.states.as_ref().map(read_only);
        Ok(Params {
            inputs,
            out: Layout::of("out", dtype, read_only(&self.out))?,
            states: Layout::if_given("states", state_dtype, states)?,
            start: Layout::if_given("initial", state_dtype, self.initial.or(states))?,
            scale: self.scale,
            has_initial: self.initial.is_some().into(),
        })
    }
}

/// The threads that share a column, so that each has at most 16 of its rows.
fn lanes(spec: &DeltaSpec) -> usize {
    if spec.k_dim <= 128 { 8 } else { 16 }
}

/// The columns of a block, whose threads have two each.
fn panel(spec: &DeltaSpec) -> usize {
    2 * THREADS / lanes(spec)
}

impl Recurrent for DeltaSpec {
    const TILE: usize = WHOLE_SEQUENCE;

    fn source(&self) -> CudaSource {
        // The kernel asserts that it agrees: a token has its rows, its values and its factors.
        let (lanes, rows) = (lanes(self), if self.gate == Gate::Channel { 3 } else { 2 });
        let token_words = rows * self.k_dim.next_multiple_of(4 * lanes) + panel(self) + 8;
        let shared_bytes = THREADS / lanes * token_words * size_of::<f32>();
        let prelude = Prelude::default()
            .types([("T", type_name(self.dtype))])
            .numbers([
                ("K_HEADS", self.k_heads),
                ("V_HEADS", self.v_heads),
                ("K_DIM", self.k_dim),
                ("V_DIM", self.v_dim),
                ("LANES", lanes),
                ("THREADS", THREADS),
                ("SHARED_BYTES", shared_bytes),
            ])
            .float("NORM_EPSILON", Self::NORM_EPSILON)
            .switches([
                ("GATES_HEADS", self.gate == Gate::Head),
                ("GATES_CHANNELS", self.gate == Gate::Channel),
                ("CORRECTS", self.beta),
                ("NORMALIZES", self.normalize_qk),
                ("TILES_HEADS", self.head_map == HeadMap::Tiled),
                ("IS_VALUE_MAJOR", self.state_order == StateOrder::ValueMajor),
            ]);
        CudaSource::new(prelude.before(shaders::DELTA), Self::NAME, THREADS as u32)
            .with_shared_bytes(shared_bytes)
    }

    fn blocks(&self) -> usize {
        self.v_heads * self.v_dim.div_ceil(panel(self))
    }

    fn tensors<'a>(&self, args: Self::Args<'a, CudaMemory>) -> Tensors<'a> {
        let DeltaArgs { batch: _, q, k, v, g, beta, scale, initial, out, states } = args;
        let [q, k, v] = [("q", q), ("k", k), ("v", v)].map(|(name, x)| (name, self.dtype, Some(x)));
        let inputs = [q, k, v, ("g", DType::F32, g), ("beta", DType::F32, beta)].map(Some);
        Tensors { inputs, initial, out, states, dtypes: [self.dtype, DType::F32], scale }
    }
}

impl Recurrent for ConvSpec {
    const TILE: usize = CONV_TILE;

    fn source(&self) -> CudaSource {
        let prelude = Prelude::default()
            .types([("T", type_name(self.dtype))])
            .numbers([
                ("CHANNELS", self.channels),
                ("WIDTH", self.width),
                ("TILE", Self::TILE),
                ("THREADS", THREADS),
            ])
            .switches([("HAS_BIAS", self.bias), ("HAS_SILU", self.silu)]);
        CudaSource::new(prelude.before(shaders::CONVOLUTION), Self::NAME, THREADS as u32)
    }

    fn blocks(&self) -> usize {
        self.channels.div_ceil(THREADS)
    }

    fn tensors<'a>(&self, args: Self::Args<'a, CudaMemory>) -> Tensors<'a> {
        let ConvArgs { batch: _, x, weight, bias, initial, out, states } = args;
        let input = |name, given| Some((name, self.dtype, given));
        let inputs =
            [input("x", Some(x)), input("weight", Some(weight)), input("bias", bias), None, None];
        Tensors { inputs, initial, out, states, dtypes: [self.dtype; 2], scale: 1.0 }
    }
}

/// The most items of a batch in `bucket`, and their blocks.
fn capacity<O: Recurrent>(spec: &O, bucket: &Bucket) -> Result<[usize; 2], DeviceError> {
    let items = bucket.seqs + bucket.tokens / O::TILE;
    Ok([items, indexed("blocks", items.saturating_mul(spec.blocks()))?])
}

/// One program serves every bucket.
struct OnCuda;

impl<D, O> OperatorKernels<D, O> for OnCuda
where
    D: Device<Source = CudaSource, Memory = CudaMemory>,
    O: Recurrent,
{
    fn keys(&self, _: &D, spec: &O, bucket: &Bucket) -> Result<Vec<KernelKey<O>>, DeviceError> {
        capacity(spec, bucket).map(|_| vec![KernelKey::new(Role::Prefill, *spec)])
    }

    fn source(&self, _: &D, key: &KernelKey<O>) -> Result<CudaSource, DeviceError> {
        Ok(key.spec.source())
    }

    fn new_plan(
        &self,
        device: &D,
        &spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<D, O>>,
    ) -> Result<Box<dyn OperatorPlan<D, O>>, DeviceError> {
        let [items, blocks] = capacity(&spec, bucket)?;
        let table = device.alloc(table_bytes(items, bucket.seqs + bucket.tokens))?;
        let program = Arc::clone(&programs[0].program);
        Ok(Box::new(Plan::<D, O> { spec, program, blocks, table, staging: Vec::new() }))
    }
}

struct Plan<D: Device, O> {
    spec: O,
    program: Arc<D::Program>,
    blocks: usize,
    table: D::Buffer,
    staging: Vec<u8>,
}

impl<D: Device<Memory = CudaMemory>, O: Recurrent> OperatorPlan<D, O> for Plan<D, O> {
    fn lower(&mut self, device: &D, batch: &CheckedStateBatch) -> Result<(), DeviceError> {
        fill_table(&mut self.staging, batch, O::TILE)?;
        device.write(ViewMut::new(&mut *self.table).slice(0..self.staging.len())?, &self.staging)
    }

    fn bytes(&self) -> usize {
        self.table.byte_len()
    }

    unsafe fn run(&mut self, device: &D, args: O::Args<'_, CudaMemory>) -> Result<(), DeviceError> {
        let mut tensors = self.spec.tensors(args);
        let (params, table) = (tensors.params()?, View::new(&*self.table));
        // A tensor that is absent is never read.
        let given = tensors.inputs.iter().flatten().map(|&(_, _, input)| input);
        let (mut inputs, mut count) = ([table; 2 + MAX_INPUTS], 1);
        for input in [tensors.initial].into_iter().chain(given) {
            inputs[count] = input.map_or(table, |input| input.view);
            count += 1;
        }
        let mut nothing = no_memory();
        let states = tensors.states.as_mut().map(|states| states.view.reborrow());
        let mut outputs =
            [tensors.out.view.reborrow(), states.unwrap_or(ViewMut::new(&mut nothing))];
        let grid = [self.blocks as u32, 1, 1];
        // SAFETY: the table names only tokens and slots of the batch, which the caller says that the
        // tensors hold, and that no two sequences write. The blocks of one have columns of their own.
        unsafe {
            device.launch(&self.program, Launch::new(grid, &inputs[..count], &mut outputs, &params))
        }
    }
}
