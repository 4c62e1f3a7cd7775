//! Tests of the wgpu device.
