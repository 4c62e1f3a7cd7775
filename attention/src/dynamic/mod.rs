//! A runtime whose device is chosen at run time.
