//! The device's source language: one operator, with every size fixed.

use heedful::{
    DType, Spec,
    hal::{DeviceError, Launch},
};

/// What the device compiles. It runs with one grid, and with index tables of one size.
///
/// Tensors are reached through those tables, so their own sizes are no part of the shape.
#[derive(Debug, Clone)]
pub struct Graph {
    pub(crate) operator: Operator,
    pub(crate) grid: [u32; 3],
    /// The sizes of the index tables, which are the first inputs.
    pub(crate) table_bytes: Vec<usize>,
    /// The query-key pairs that a launch pays for.
    pub(crate) pairs: u64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Operator {
    FlatAttention(Spec),
    Scatter { from: DType, to: DType },
    Merge(DType),
}

impl Graph {
    pub(crate) fn check_shape(&self, launch: &Launch<'_, '_, [u8]>) -> Result<(), DeviceError> {
        let tables = launch.inputs.iter().take(self.table_bytes.len()).map(|view| view.byte_len());
        if launch.grid == self.grid && tables.clone().eq(self.table_bytes.iter().copied()) {
            return Ok(());
        }
        Err(DeviceError::Invalid(format!(
            "the launch has grid {:?} and tables of {:?} bytes, but the graph was compiled for \
             {:?} and {:?}",
            launch.grid,
            Vec::from_iter(tables),
            self.grid,
            self.table_bytes
        )))
    }
}
