//! What the port promises, tested through Heedful's public API.

mod conformance;
mod load_time;
mod replay;
mod shapes;
