//! What the port gets from the defaults of `Device`.

use heedful::{DType, DeviceTensor, copy_pages};
use heedful_static_shape::StaticShape;

#[test]
fn a_device_that_cannot_copy_has_its_pages_copied_through_the_host() {
    let device = StaticShape::new();
    let mut cache =
        DeviceTensor::from_bytes(&device, DType::U8, &[3, 2], &[1, 2, 3, 4, 5, 6]).unwrap();
    copy_pages(&device, cache.view_mut(), &[(2, 0), (1, 2)]).unwrap();
    assert_eq!(cache.to_bytes(&device).unwrap(), [5, 6, 3, 4, 3, 4]);
}
