//! CUDA C++ source.
