//! Compiling every bucket's programs before serving starts.
