//! Hands out the pages of a KV cache.
