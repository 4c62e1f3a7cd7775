//! Serving a trace with continuous batching.
