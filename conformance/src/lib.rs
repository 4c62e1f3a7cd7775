//! A reference, case files and a conformance suite for any Heedful device.
