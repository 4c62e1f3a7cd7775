//! Timing workloads against the ceilings of a device.
