//! The native part of the Python package: it checks arrays through DLPack, and runs Heedful without
//! the GIL. What only an array's own library can do, it asks of `heedful._library`.

mod append;
mod array;
mod attend;
mod call;
mod case_file;
mod cpus;
mod error;
mod gpu;
mod indices;
mod library;
mod linear;
mod merge;
mod openmp;
mod place;
mod plan;
mod run;
mod step;
mod switch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        append::append,
        attend::attend,
        call::block_bytes,
        case_file::{case_options, save_case},
        cpus::{forget_threads, set_num_threads},
        linear::{causal_conv, delta_rule},
        merge::merge_states,
        place::{cpu_info, flag_outside},
        plan::{Plan, ranges_from_mask},
        switch::{Override, count_call, counts},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const BLOCK_LEN: usize = heedful::KvFormat::BLOCK_LEN;
    #[pymodule_export]
    const MAX_HEADS: usize = heedful::limits::MAX_HEADS;
    #[pymodule_export]
    const MAX_HEAD_DIM: usize = heedful::limits::MAX_HEAD_DIM;
}
