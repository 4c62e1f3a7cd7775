//! Request-length traces.
