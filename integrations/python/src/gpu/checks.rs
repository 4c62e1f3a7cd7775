//! Lengths and slots that are on the GPU, which the host would have to wait to read.
//!
//! Kernels check them there. A fault raises the device's flag, which makes the next call an error.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Mutex, MutexGuard, PoisonError},
};

use heedful::{
    AppendPlan, Attention, Device, Spec,
    dynamic::{AnyDevice, AnyMemory, Wraps},
    hal::{
        Launch, View, ViewMut,
        cuda::{Cuda, CudaMemory, CudaProgram, CudaSource},
    },
    limits::{MAX_PAGES, MAX_TOKENS},
};

use super::Queue;
use crate::{
    array::Array,
    error::{Result, require},
    indices::Kind,
};

const THREADS: usize = 128;
const BEYOND: &str = "slot_mapping has {value}, but the cache has {limit} slots";
const REPEATED: &str = "slot_mapping has {value} twice, but a slot holds one token";

/// A flag's word holds a message's number, then a limit and the bad value in this many bits each.
const VALUE_BITS: u32 = 28;

/// The faults that kernels have been told of, with places for `{value}` and `{limit}`.
static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Graphs may use any of this, so it is kept for ever. Sizes are powers of two, so there are few.
pub struct Checks {
    /// The address of the device's flag.
    flag: u64,
    programs: HashMap<&'static str, CudaProgram>,
    /// By spec and capacity.
    appends: HashMap<(Spec, usize), AppendPlan<AnyDevice>>,
    /// By the number of slots: an `i32` for each, to find those that are repeated.
    holders: HashMap<usize, <Cuda as Device>::Buffer>,
}

impl Checks {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let (programs, appends, holders) = Default::default();
        Ok(Self { flag: cuda.flag(describe)?, programs, appends, holders })
    }

    fn flag(&self) -> CudaMemory {
        // SAFETY: the flag is one word that lives as long as the device.
        unsafe { CudaMemory::from_raw(self.flag, size_of::<u64>()) }
    }
}

impl Queue {
    /// `values` is a vector of int64.
    pub fn flag_outside(
        &mut self,
        values: &Array,
        limits: RangeInclusive<i64>,
        message: &str,
    ) -> Result<()> {
        require!(
            values.shape.len() == 1 && values.element.size() == 8,
            "values must be a vector of int64"
        );
        self.compile("flag_outside")?;
        let (count, checks) = (values.shape[0], &self.state.checks);
        let params =
            [count as i64, *limits.start(), *limits.end(), fault(message, *limits.end())? as i64];
        let (inputs, mut flag) =
            ([AnyMemory::inner_view(View::new(values.memory()))?], checks.flag());
        let outputs = &mut [ViewMut::new(&mut flag)];
        let launch = Launch::new(grid(count), &inputs, outputs, &params);
        // SAFETY: the kernel reads `count` values, and writes only the flag.
        Ok(unsafe { self.cuda.launch(&checks.programs["flag_outside"], launch) }?)
    }

    /// A plan that the GPU fills from `mapping`. A slot that is at fault is flagged and skipped.
    pub fn plan_append(
        &mut self,
        spec: Spec,
        mapping: &Array,
        pages: usize,
        padding_page: Option<usize>,
    ) -> Result<&AppendPlan<AnyDevice>> {
        let (tokens, words) = tokens_and_words(mapping)?;
        let (pages, page_size) = (pages.min(MAX_PAGES), spec.page_size.unwrap_or(1));
        let key = (spec, tokens.next_power_of_two());
        if !self.state.checks.appends.contains_key(&key) {
            self.check_may_prepare()?;
            let plan = Attention::new(self.runtime, spec)?.plan_append(&vec![-1; key.1])?;
            self.state.checks.appends.insert(key, plan);
        }
        let slots = (pages * page_size).next_power_of_two();
        if !self.state.checks.holders.contains_key(&slots) {
            self.check_may_prepare()?;
            self.state.checks.holders.insert(slots, self.cuda.alloc(slots * size_of::<i32>())?);
        }
        ["claim_slots", "place_slots"].into_iter().try_for_each(|name| self.compile(name))?;

        let mut flag = self.state.checks.flag();
        let Checks { programs, appends, holders, .. } = &mut self.state.checks;
        let (plan, holders) =
            appends.get_mut(&key).zip(holders.get_mut(&slots)).expect("just made");
        let (beyond, repeated) = (fault(BEYOND, (pages * page_size) as i64)?, fault(REPEATED, 0)?);
        let padding_page = padding_page.unwrap_or(usize::MAX >> 1);
        let params =
            [tokens, plan.capacity(), words, pages, page_size, padding_page, beyond, repeated];
        let params = params.map(|number| number as i64);
        let (entries, grid) =
            (AnyMemory::inner_view(View::new(mapping.memory()))?, grid(plan.capacity()));
        // SAFETY: the kernels read `tokens` entries, and touch the holders only of slots inside the
        // cache. Each of the plan's slots is written once: as skipped, or as one that it holds.
        unsafe {
            let outputs = &mut [ViewMut::new(&mut **holders)];
            self.cuda.launch(
                &programs["claim_slots"],
                Launch::new(grid, &[entries], outputs, &params),
            )?;
            let inputs = [entries, View::new(&**holders)];
            let outputs =
                &mut [AnyMemory::inner_view_mut(plan.slots_mut(tokens)?)?, ViewMut::new(&mut flag)];
            self.cuda
                .launch(&programs["place_slots"], Launch::new(grid, &inputs, outputs, &params))?;
        }
        Ok(plan)
    }

    fn compile(&mut self, kernel: &'static str) -> Result<()> {
        if !self.state.checks.programs.contains_key(kernel) {
            self.check_may_prepare()?;
            let text = format!("constexpr int THREADS = {THREADS}, VALUE_BITS = {VALUE_BITS};\n")
                + include_str!("checks.cu");
            let program = self.cuda.compile(&CudaSource::new(text, kernel, THREADS as u32))?;
            self.state.checks.programs.insert(kernel, program);
        }
        Ok(())
    }
}

fn grid(entries: usize) -> [u32; 3] {
    [entries.div_ceil(THREADS).max(1) as u32, 1, 1]
}

/// The entries of a slot mapping, and the 32-bit words of each.
fn tokens_and_words(mapping: &Array) -> Result<(usize, usize)> {
    let (Array { name, shape, .. }, kind) = (mapping, Kind::of(mapping)?);
    if kind == Kind::U32 {
        return Err(mapping.wrong_type("int32 or int64 on a GPU"));
    }
    mapping.check_axes(&["tokens"])?;
    require!(shape[0] <= MAX_TOKENS, "{name} has shape {shape:?}, but the limit is {MAX_TOKENS}");
    Ok((shape[0], kind.size() / size_of::<u32>()))
}

fn messages() -> MutexGuard<'static, Vec<String>> {
    MESSAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a kernel stores in the flag, but for the bad value.
fn fault(message: &str, limit: i64) -> Result<usize> {
    let mut messages = messages();
    let index = messages.iter().position(|known| known == message).unwrap_or(messages.len());
    require!(index < i8::MAX as usize, "a GPU's flag has too many messages");
    if index == messages.len() {
        messages.push(message.into());
    }
    Ok(((index + 1) << VALUE_BITS | limit.clamp(0, (1 << VALUE_BITS) - 1) as usize) << VALUE_BITS)
}

fn describe(word: u64) -> String {
    let (number, limit) = (word >> (2 * VALUE_BITS), (word >> VALUE_BITS) % (1 << VALUE_BITS));
    let value = (word << (u64::BITS - VALUE_BITS)) as i64 >> (u64::BITS - VALUE_BITS);
    let further = if value.abs() == (1 << (VALUE_BITS - 1)) - 1 { " or beyond" } else { "" };
    let message = messages().get((number as usize).wrapping_sub(1)).cloned().unwrap_or_default();
    let message = message.replace("{value}", &format!("{value}{further}"));
    format!("in an earlier call on this GPU, {}", message.replace("{limit}", &limit.to_string()))
}
