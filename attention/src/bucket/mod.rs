//! Ladders of sizes, and sets of buckets that cover a server's limits.
