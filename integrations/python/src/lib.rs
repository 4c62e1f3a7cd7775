//! The native part of the Python package: it borrows arrays, and runs Heedful without the GIL.
//!
//! The Python part owns the public names, allocates results, and knows PyTorch from NumPy.

mod append;
mod array;
mod call;
mod case_file;
mod error;
mod gpu;
mod indices;
mod merge;
mod openmp;
mod place;
mod plain;
mod plan;
mod runtime;
mod step;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        append::append, array::contents, gpu::Gpu, merge::merge_states, plain::attend_plain,
        plan::Plan, runtime::Runtime, step::key_ranges::ranges_from_mask,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
