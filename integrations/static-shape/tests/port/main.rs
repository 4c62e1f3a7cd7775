//! What the port promises, tested through Heedful's public API.

mod conformance;
mod features;
mod load_time;
mod memory;
mod replay;
mod shapes;
