//! Batches from the metadata arrays that serving engines already hold.
