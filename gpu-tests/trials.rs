//! Turns functions into tests that show as ignored where they cannot run. Both devices' tests
//! include this.

use std::env;

use heedful::hal::DeviceError;
use libtest_mimic::{Completion, Failed, Trial};

pub type Outcome<T = ()> = Result<T, Failed>;
/// Why a test cannot run on the device, if it cannot. An error says that there is no device.
pub type Obstacle = fn() -> Result<Option<&'static str>, DeviceError>;

/// Makes a trial of each function that is named.
macro_rules! trials {
    ($obstacle:expr; $($module:ident::{$($test:ident),+ $(,)?}),+ $(,)?) => {
        vec![$($($crate::trials::trial(
            concat!(stringify!($module), "::", stringify!($test)), $obstacle, $module::$test,
        )),+),+]
    };
}
pub(crate) use trials;

pub fn devices_are_required() -> bool {
    env::var_os("HEEDFUL_REQUIRE_DEVICES").is_some()
}

pub fn trial(name: &str, obstacle: Obstacle, test: fn() -> Outcome) -> Trial {
    Trial::ignorable_test(name, move || match obstacle() {
        Ok(None) => test().map(|()| Completion::Completed),
        Ok(Some(reason)) => Ok(Completion::ignored_with(reason)),
        Err(error @ (DeviceError::Missing(_) | DeviceError::Unsupported(_)))
            if !devices_are_required() =>
        {
            Ok(Completion::ignored_with(error))
        }
        Err(error) => Err(error.into()),
    })
}
