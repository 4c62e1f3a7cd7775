//! The WGPU device.
