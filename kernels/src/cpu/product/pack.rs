//! Turns rows of f32 into pairs.
//!
//! For integers, each row is first divided by a *unit* of its own: the smallest with which no
//! element overflows 16 bits, nor any sum 32. So no row's rounding depends on another row.

use std::ops::Range;

use super::Product;
use crate::cpu::simd::Simd;

/// The largest magnitudes that an operand's integers may have.
#[derive(Clone, Copy)]
pub enum Bound {
    /// A row of Q or of K has a norm of at most 46,000, and 2³¹ is over the square of that.
    Norm,
    /// A row of weights, of which none is negative, adds up to under 2¹⁸ once it is rounded.
    Sum,
    /// An element of V is under 2¹³.
    Peak,
}

/// What one integer stands for, in a row of these `vectors`. It is NaN if one of them is.
#[inline(always)]
fn unit<S: Simd>(simd: S, bound: Bound, vectors: impl Iterator<Item = S::Vector>) -> f32 {
    let (mut sum, mut peak) = (simd.zero(), simd.zero());
    for vector in vectors {
        let magnitude = match bound {
            Bound::Sum => vector,
            Bound::Norm | Bound::Peak => simd.max(simd.sub(simd.zero(), vector), vector),
        };
        (sum, peak) = (simd.add(sum, magnitude), simd.max(peak, magnitude));
    }
    let (sum, peak) = (simd.sum4([sum; 4])[0], simd.max4([peak; 4])[0]);
    let (for_elements, for_sums) = match bound {
        // This bounds the norm, and unlike a sum of squares it cannot underflow.
        Bound::Norm => (peak * (1.0 / 32_767.0), sum.sqrt() * peak.sqrt() * (1.0 / 46_000.0)),
        Bound::Sum => (peak * (1.0 / 32_767.0), sum * (1.0 / 262_000.0)),
        Bound::Peak => (peak * (1.0 / 8_191.0), sum * 0.0),
    };
    if for_elements > for_sums { for_elements } else { for_sums }
}

/// Brings a row within `bound` if the format needs that, and gives its unit.
///
/// A unit of zero, infinity or NaN leaves values that are packed as zeros.
#[inline(always)]
pub fn fit<S: Simd, P: Product<S>>(simd: S, bound: Bound, row: &mut [S::Vector]) -> f32 {
    if !P::IS_INTEGER {
        return 1.0;
    }
    let unit = unit(simd, bound, row.iter().copied());
    let gain = simd.splat(unit.recip());
    for vector in row {
        *vector = simd.mul(*vector, gain);
    }
    unit
}

/// Packs a row of Q or of K into its own first half, and gives its unit.
#[inline(always)]
pub fn row<S: Simd, P: Product<S>>(simd: S, product: P, row: &mut [S::Vector]) -> f32 {
    let unit = fit::<S, P>(simd, Bound::Norm, row);
    for pair in 0..row.len() / 2 {
        row[pair] = product.pack([row[2 * pair], row[2 * pair + 1]]);
    }
    unit
}

/// Packs `columns` of the first `units.len()` rows of a panel of weights, in place.
///
/// Each key's unit of V is folded into its weights, since it differs along the summed axis.
#[inline(always)]
pub fn weights<S: Simd, P: Product<S>>(
    simd: S,
    product: P,
    panel: &mut [S::Vector],
    (columns, value_units): (Range<usize>, &[S::Vector]),
    units: &mut [f32],
) {
    let (panel, value_units) =
        (&mut panel[..columns.end * S::PANEL_ROWS], &value_units[..columns.end]);
    assert!(units.len() <= S::PANEL_ROWS);
    macro_rules! weight {
        ($row:expr, $column:expr) => {{
            let weight = panel[$column * S::PANEL_ROWS + $row];
            if P::IS_INTEGER { simd.mul(weight, value_units[$column]) } else { weight }
        }};
    }
    for (row, to) in units.iter_mut().enumerate() {
        let row_weights = columns.clone().map(
            #[inline(always)]
            |column| weight!(row, column),
        );
        *to = if P::IS_INTEGER { unit(simd, Bound::Sum, row_weights) } else { 1.0 };
    }
    for (row, unit) in units.iter().enumerate() {
        let gain = simd.splat(unit.recip());
        for pair in columns.start / 2..columns.end / 2 {
            let (low, high) = (weight!(row, 2 * pair), weight!(row, 2 * pair + 1));
            panel[pair * S::PANEL_ROWS + row] = product.pack(match P::IS_INTEGER {
                true => [simd.mul(low, gain), simd.mul(high, gain)],
                false => [low, high],
            });
        }
    }
}
