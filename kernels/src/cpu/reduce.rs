//! Joins the partial results of a sequence's splits, as the tree that they are subtrees of.

use heedful_hal::cpu::{Block, CpuSource};

use super::{
    call::Call,
    launch::params_of,
    query::Query,
    results::Results,
    schedule::REDUCE_ROWS,
    simd::Simd,
    tree::{Adjacent, Trees},
    workspace::Workspace,
};
use crate::{KernelKey, Spec, work::Row};

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    CpuSource::new(run::<S>, Workspace::measure(|workspace| _ = trees::<S>(workspace, &key.spec)))
}

fn trees<'a, S: Simd>(workspace: &mut Workspace<'a>, spec: &Spec) -> Trees<'a, S> {
    Trees::new(workspace, [1, REDUCE_ROWS, spec.v_head_dim], Adjacent::Vectors)
}

/// # Safety
///
/// The block is one of a launch that [`CpuPlan`](super::plan::CpuPlan) made for this program.
unsafe fn run<S: Simd>(block: Block<'_>) {
    // SAFETY: the contract is the caller's.
    let (simd, call): (_, &Call<'_>) = (S::token(), unsafe { params_of(&block) });
    // SAFETY: only the rows that the schedule gives this block are read and written below.
    let mut results = unsafe { Results::new(&block, call, 0) };
    let mut trees = trees::<S>(&mut Workspace::new(block.workspace), call.spec);
    let schedule = call.schedule;
    let (sequence, rows) = schedule.rows_to_reduce(block.index[0] as usize);
    let work = &schedule.work.sequences[sequence];
    let mut first_partials = [0; REDUCE_ROWS];
    for (first, row) in first_partials.iter_mut().zip(rows.clone()) {
        let (kv_head, row) = (row / work.rows, row % work.rows);
        *first = kv_head * schedule.work.partials + work.first_partial + row * work.splits;
    }
    let first_partials = &first_partials[..rows.len()];

    simd.enter(
        #[inline(always)]
        || {
            for split in 0..work.splits {
                let leaf = results.leaf_of_partial::<S>(first_partials[0] + split);
                let mut state = trees.begin(simd, 0, rows.len(), leaf);
                for (row, first) in first_partials.iter().enumerate() {
                    results.read_partial(first + split, &mut state, row);
                }
                trees.commit(simd, 0, rows.len(), leaf);
            }
            let state = trees.finish(simd, 0, rows.len());
            for (index, row) in rows.enumerate() {
                let (kv_head, row) = (row / work.rows, row % work.rows);
                let (query, head) = (row / call.group_size, row % call.group_size);
                let query = Query::new(call, Row { sequence, query, head, partial: None }, &(0..0));
                results.write(simd, (&query, kv_head), (&state, index));
            }
        },
    );
}
