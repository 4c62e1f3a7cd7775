//! The kernels for devices that compile CUDA C++.
