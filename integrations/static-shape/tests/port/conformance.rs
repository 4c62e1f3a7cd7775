//! The device means by attention what every other device does.

use heedful::{Runtime, backend::Phase};
use heedful_conformance::Suite;
use heedful_static_shape::StaticShape;

#[test]
fn the_device_passes_every_case() {
    let report = Suite::new().run(&Runtime::new(StaticShape::new())).unwrap();
    assert!(report.conforms(), "{report}");
}

#[test]
fn a_window_that_the_device_lacks_is_refused_and_never_ignored() {
    for phase in [Phase::Prefill, Phase::Decode] {
        let runtime = Runtime::new(StaticShape::new().without_windows(phase));
        let report = Suite::new().cases(64).run(&runtime).unwrap();
        assert!(
            report.failures.is_empty() && report.unsupported() > 0 && !report.conforms(),
            "{report}"
        );
    }
}
