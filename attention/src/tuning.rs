//! Tiles that were timed on one device, and the files that keep them.

use heedful_kernels::Tiles;

use crate::{Backend, Spec};

/// The best tile for each spec and role. The default holds none, and leaves the back end's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tuning {}

impl Tuning {
    pub(crate) fn tiles<D: Backend>(&self, _device: &D, _spec: &Spec) -> Tiles {
        Tiles::default()
    }
}
