//! Tests of the cuda device.
