//! Appending by a slot mapping that is on the GPU, which the host would have to wait to read.

use std::collections::HashMap;

use heedful::{
    AppendPlan, Attention, Device, Spec,
    hal::{
        Launch, View,
        cuda::{Cuda, CudaMemory, CudaProgram, CudaSource},
    },
    limits::{MAX_PAGES, MAX_TOKENS},
};

use super::{NOT_WARMED_UP, State};
use crate::{
    array::{ArrayMemory, Foreign, wrong_type},
    error::{Result, require},
    indices::Kind,
};

const THREADS: usize = 128;

#[derive(Default)]
pub struct Slots {
    program: Option<CudaProgram>,
    /// By spec and capacity. They are small, and graphs may use them, so they are kept for ever.
    plans: HashMap<(Spec, usize), AppendPlan<Cuda>>,
}

impl State {
    /// A plan that the GPU fills from `mapping`. It skips a slot beyond the cache's `pages`.
    pub fn plan_append(
        &mut self,
        spec: Spec,
        mapping: &Foreign,
        pages: usize,
        padding_page: Option<usize>,
    ) -> Result<&AppendPlan<Cuda>> {
        let (tokens, words) = tokens_and_words(mapping)?;
        let key @ (_, capacity) = (spec, tokens.next_power_of_two());
        if !self.slots.plans.contains_key(&key) {
            self.check_uncaptured(NOT_WARMED_UP)?;
            let plan = Attention::new(&self.runtime, spec)?.plan_append(&vec![-1; capacity])?;
            self.slots.plans.insert(key, plan);
        }
        let (cuda, Slots { program, plans }) = (self.runtime.device(), &mut self.slots);
        let program = match program {
            Some(program) => program,
            None => program.insert(cuda.compile(&source())?),
        };
        let plan = plans.get_mut(&key).expect("it has just been made");

        let (page_size, padding_page) =
            (spec.page_size.unwrap_or(1), padding_page.unwrap_or(pages));
        let params =
            [tokens, plan.capacity(), words, pages.min(MAX_PAGES), page_size, padding_page];
        let params = params.map(|size| size as i64);
        let inputs = Vec::from_iter(CudaMemory::of(mapping, None).map(View::new));
        let grid = [plan.capacity().div_ceil(THREADS) as u32, 1, 1];
        // SAFETY: the kernel reads `tokens` entries of the mapping, and writes every slot once, as
        // skipped or inside the caches. Repeats cannot be seen from here: on a GPU they are writes
        // of numbers that race inside the cache, which Python's documentation forbids.
        unsafe {
            let mut outputs = [plan.slots_mut(tokens)?];
            cuda.launch(program, Launch::new(grid, &inputs, &mut outputs, &params))?;
        }
        Ok(plan)
    }
}

/// The entries of a slot mapping, and the 32-bit words of each.
fn tokens_and_words(mapping: &Foreign) -> Result<(usize, usize)> {
    let (Foreign { name, shape, .. }, kind) = (mapping, Kind::of(mapping)?);
    if matches!(kind, Kind::U32) {
        return Err(wrong_type(mapping, "int32 or int64 on a GPU").into());
    }
    require!(shape.len() == 1, "{name} has shape {shape:?}, but must be 1-dimensional");
    require!(shape[0] <= MAX_TOKENS, "{name} has shape {shape:?}, but the limit is {MAX_TOKENS}");
    require!(mapping.kernel_strides().is_some(), "{name} must be contiguous and aligned");
    Ok((shape[0], kind.size() / size_of::<u32>()))
}

fn source() -> CudaSource {
    let text = format!("constexpr int THREADS = {THREADS};\n{}", include_str!("slots.cu"));
    CudaSource::new(text, "slots", THREADS as u32)
}
