//! WGSL source.
