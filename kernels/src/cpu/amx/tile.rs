//! The shapes that tiles give the kernel.

use crate::cpu::{leaf::LEAF_KEYS, simd::avx512::Vector};

/// The values of the summed axis that one instruction takes, and so the keys of a block.
pub const STEP: usize = 32;

/// Two tiles' worth of rows, so that each load of K or of V serves two products.
pub const PANEL_ROWS: usize = 32;

pub const BRANCH_LEAVES: usize = 4;
pub const LEAF_BLOCKS: usize = LEAF_KEYS / STEP;
pub const BLOCKS: usize = BRANCH_LEAVES * LEAF_BLOCKS;

pub type Tile = [Vector; 16];

/// One side of a step of 2 x 2 tiles.
pub type Operand = [Tile; 2];

pub type Branch<'a> = crate::cpu::prefill::sweep::Branch<'a, BRANCH_LEAVES>;
