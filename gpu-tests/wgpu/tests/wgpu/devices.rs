//! The ways in which the tests open the adapter.

use heedful::{
    Backend, Runtime,
    hal::wgpu::{
        Wgpu,
        v31::{self, wgpu},
    },
};
use pollster::block_on;

use crate::Outcome;

/// Without the self-check, which would compile and launch more than a test asks for.
pub fn runtime<D: Backend>(device: D) -> Runtime<D> {
    Runtime::new(device).with_self_check(false)
}

/// All that the adapter has, less what `HEEDFUL_WGPU` takes away.
pub fn best() -> Outcome<Wgpu> {
    Ok(Wgpu::builder().with_env()?.build()?)
}

/// No more than every WebGPU device has.
pub fn least() -> Outcome<Wgpu> {
    Ok(Wgpu::builder().baseline().default_limits().build()?)
}

/// Like [`least`], but adopted, and with sizes so low that small cases need several bindings,
/// several buffers and folded grids.
pub fn cramped(binding_bytes: u64) -> Outcome<Wgpu> {
    let instance = wgpu::Instance::default();
    let adapter = block_on(instance.request_adapter(&Default::default()))?;
    let required_limits = wgpu::Limits {
        max_storage_buffer_binding_size: binding_bytes,
        max_buffer_size: binding_bytes * 3 / 2,
        max_compute_workgroups_per_dimension: 100,
        ..wgpu::Limits::defaults()
    };
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&descriptor))?;
    Ok(v31::adopt_device(device, queue)?)
}

/// A buffer such as a caller would make.
pub fn callers_buffer(device: &Wgpu, bytes: usize) -> wgpu::Buffer {
    use wgpu::BufferUsages;
    v31::handles(device).0.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    })
}
