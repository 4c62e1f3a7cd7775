//! Writes new keys or values to their slots in a paged cache.

use bytemuck::{Pod, Zeroable};
use heedful::{
    DType,
    backend::Slot,
    hal::{View, ViewMut},
};

use super::{Layout, table};

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ScatterParams {
    pub new: Layout,
    pub cache: Layout,
    pub scale: f64,
}

/// `inputs` are the slots and the new tokens.
pub(super) fn run(
    [from, to]: [DType; 2],
    params: &ScatterParams,
    inputs: &[View<'_>],
    cache: &mut ViewMut<'_>,
) {
    let [_, width, heads, _] = params.new.shape;
    for (token, slot) in table::<Slot>(inputs[0]).enumerate().filter(|(_, slot)| slot.page >= 0) {
        for head in 0..heads {
            let values = params.new.load(inputs[1], from, [token / width, token % width, head]);
            let place = [slot.page as usize, slot.offset as usize, head];
            params.cache.store(cache, to, place, values.map(|value| value / params.scale));
        }
    }
}
