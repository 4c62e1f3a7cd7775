//! The products of 2 x 2 tiles, with room for vector work after each instruction.
//!
//! Tiles 0 to 3 hold the sums, 4 and 5 one operand, and 6 and 7 the other.

use super::{scheme::Terms, tile::Operand, unit::Unit};

/// Adds one step of a product to tiles 0 to 3, and calls `between` after each tile's share.
#[inline(always)]
pub fn multiply<const HALVES: usize>(
    unit: &mut Unit,
    terms: Terms,
    a: &[Operand],
    b: &[Operand],
    mut between: impl FnMut(),
) {
    let mut before = (usize::MAX, usize::MAX);
    for &(i, j) in terms {
        let (is_new_a, is_new_b) = (i != before.0, j != before.1);
        before = (i, j);
        if is_new_b {
            unit.load::<6>(&b[j][0]);
        }
        if is_new_a {
            unit.stream::<4>(&a[i][0]);
        }
        unit.multiply::<0, 4, 6>();
        between();
        if HALVES == 2 {
            if is_new_b {
                unit.load::<7>(&b[j][1]);
            }
            unit.multiply::<1, 4, 7>();
            between();
        }
        if is_new_a {
            unit.stream::<5>(&a[i][1]);
        }
        unit.multiply::<2, 5, 6>();
        between();
        if HALVES == 2 {
            unit.multiply::<3, 5, 7>();
            between();
        }
    }
}

/// Moves the sums of [`multiply`] to `low` and `high`, and calls `between` after each tile.
#[inline(always)]
pub fn take<const HALVES: usize>(
    unit: &mut Unit,
    [low, high]: [&mut Operand; 2],
    mut between: impl FnMut(),
) {
    unit.take::<0>(&mut low[0]);
    between();
    if HALVES == 2 {
        unit.take::<1>(&mut high[0]);
        between();
    }
    unit.take::<2>(&mut low[1]);
    between();
    if HALVES == 2 {
        unit.take::<3>(&mut high[1]);
        between();
    }
}
