//! The kernels for devices that compile WGSL.
