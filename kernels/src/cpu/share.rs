//! Runs a kernel on one block's share of the work, and keeps hidden keys from the rows.
//!
//! The kernels give a key that a row does not see a weight of zero, which costs nothing but turns
//! an infinity or a NaN in its V into NaN. So where a result is not finite, the rows are run again
//! in halves. A row that is alone reads only the keys that it sees, and since no row's arithmetic
//! depends on another, it gets the bits that it would have had.

use heedful_hal::cpu::Block;

use super::{
    call::Call, launch::params_of, results::Results, schedule::Share, workspace::Workspace,
};
use crate::Phase;

/// Attends for all the rows and heads of a share.
pub type Kernel = for<'a> fn(&'a Call<'a>, &Share<'a>, Workspace<'a>, &mut Results<'_>);

/// # Safety
///
/// The block is one of the launch that [`CpuPlan`](super::plan::CpuPlan) made for `phase`.
pub unsafe fn run(block: Block<'_>, phase: Phase, kernel: Kernel) {
    // SAFETY: the contract is the caller's.
    let call: &Call<'_> = unsafe { params_of(&block) };
    let share = call.schedule.share(phase, block.index[0] as usize);
    // SAFETY: a kernel writes only the rows and heads of its share.
    let mut results = unsafe { Results::new(&block, call, share.item.first_position()) };
    run_apart(call, &share, block.workspace, &mut results, kernel);
}

fn run_apart(
    call: &Call<'_>,
    share: &Share<'_>,
    workspace: &mut [u8],
    results: &mut Results<'_>,
    kernel: Kernel,
) {
    kernel(call, share, Workspace::new(workspace), results);
    if results.take_suspicion() {
        for half in halves(share).iter().flatten() {
            run_apart(call, half, workspace, results, kernel);
        }
    }
}

fn halves<'a>(share: &Share<'a>) -> Option<[Share<'a>; 2]> {
    let [mut low, mut high] = [share.clone(), share.clone()];
    let (of_low, of_high) = match (share.kv_heads.len(), share.item.rows.len()) {
        (2.., _) => (&mut low.kv_heads, &mut high.kv_heads),
        (_, 2..) => (&mut low.item.rows, &mut high.item.rows),
        _ => return None,
    };
    let middle = of_low.start.midpoint(of_low.end);
    (of_low.end, of_high.start) = (middle, middle);
    Some([low, high])
}
