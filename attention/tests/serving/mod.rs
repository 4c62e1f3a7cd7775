//! Ladders, bucket sets, warm-up, merged prefill and the page allocator, through the public API.

mod bucket_files;
mod bucket_sets;
mod ladders;
mod misuse;
mod model_cache;
mod page_allocator;
mod prefill;
mod same_bits;
mod warm_up;
