//! Stands in for `unit.rs` under `--cfg heedful_amx_model`. It has the same bits, and is very slow.

use bytemuck::cast;

use super::{model, tile::Tile};

pub struct Unit([model::Tile; 8]);

impl Unit {
    /// # Safety
    ///
    /// There is no condition, but the real one has some.
    pub unsafe fn new() -> Self {
        Self([[[0; _]; _]; _])
    }

    pub fn load<const T: usize>(&mut self, from: &Tile) {
        self.0[T] = cast(*from);
    }

    pub fn stream<const T: usize>(&mut self, from: &Tile) {
        self.load::<T>(from);
    }

    pub fn take<const T: usize>(&mut self, to: &mut Tile) {
        *to = cast(std::mem::take(&mut self.0[T]));
    }

    pub fn multiply<const C: usize, const A: usize, const B: usize>(&mut self) {
        let [c, a, b] = self.0.get_disjoint_mut([C, A, B]).expect("the hardware would fault");
        model::multiply(c, a, b);
    }
}
