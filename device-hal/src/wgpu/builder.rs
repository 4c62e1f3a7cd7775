//! Finds an adapter, and opens a device on it.

use pollster::block_on;

use super::{
    device::Wgpu,
    driver_check,
    gpu::Faults,
    limits::{Matrices, WgpuLimits},
};
use crate::DeviceError;

const ENVIRONMENT_VARIABLE: &str = "HEEDFUL_WGPU";

const NO_ADAPTER: &str = "wgpu found no adapter: install your GPU's Vulkan, Metal or DirectX 12 \
    driver (on Debian or Ubuntu, libvulkan1 with mesa-vulkan-drivers or nvidia-driver). DirectX 12 \
    also needs DXC's dxcompiler.dll, beside the program or in PATH. With no GPU, \
    scripts/with-devices in Heedful's repository sets up a software driver";

impl Wgpu {
    /// The best adapter, with every useful feature and the highest limits that it has.
    pub fn new() -> Result<Self, DeviceError> {
        Self::builder().build()
    }

    /// Chooses an adapter, or holds it to fewer features or lower limits.
    pub fn builder() -> WgpuBuilder {
        WgpuBuilder::default()
    }
}

/// Options for a [`Wgpu`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct WgpuBuilder {
    adapter: usize,
    baseline: bool,
    without_matrices: bool,
    default_limits: bool,
    unchecked_driver: bool,
    static_shapes: bool,
}

impl WgpuBuilder {
    /// Takes the adapter at `index`. Discrete GPUs come first, and software drivers last.
    pub fn adapter(self, index: usize) -> Self {
        Self { adapter: index, ..self }
    }

    /// Uses no optional feature: no subgroups, no f16, and nothing that WGSL does not promise.
    pub fn baseline(self) -> Self {
        Self { baseline: true, ..self }
    }

    /// Leaves the adapter's cooperative matrices unused.
    pub fn without_matrices(self) -> Self {
        Self { without_matrices: true, ..self }
    }

    /// Keeps to WebGPU's default limits, even if the adapter has higher ones.
    pub fn default_limits(self) -> Self {
        Self { default_limits: true, ..self }
    }

    /// Accepts a driver that ends long loops early. Its results may be wrong, with no error.
    pub fn unchecked_driver(self) -> Self {
        Self { unchecked_driver: true, ..self }
    }

    /// Has kernels compile in their buckets' sizes, as on a device that needs static shapes.
    /// By default all buckets share programs. The results are the same either way.
    pub fn static_shapes(self, static_shapes: bool) -> Self {
        Self { static_shapes, ..self }
    }

    /// Adds the options that `HEEDFUL_WGPU` lists between commas: `baseline`, `no-matrices`,
    /// `default-limits` and `unchecked-driver`.
    pub fn with_env(self) -> Result<Self, DeviceError> {
        let list = std::env::var_os(ENVIRONMENT_VARIABLE).unwrap_or_default();
        list.to_string_lossy().split(',').try_fold(self, |builder, option| match option.trim() {
            "" => Ok(builder),
            "baseline" => Ok(builder.baseline()),
            "no-matrices" => Ok(builder.without_matrices()),
            "default-limits" => Ok(builder.default_limits()),
            "unchecked-driver" => Ok(builder.unchecked_driver()),
            other => Err(DeviceError::Invalid(format!(
                "{ENVIRONMENT_VARIABLE} has {other:?}, but may list only baseline, no-matrices, \
                 default-limits and unchecked-driver"
            ))),
        })
    }

    /// Opens the device, and checks that its driver can be trusted.
    pub fn build(self) -> Result<Wgpu, DeviceError> {
        let adapter = find_adapter(self.adapter)?;
        let mut descriptor = wgpu::DeviceDescriptor::default();
        if !self.baseline {
            let useful = wgpu::Features::SUBGROUP | wgpu::Features::SHADER_F16;
            descriptor.required_features = adapter.features() & useful;
            if !self.without_matrices && Matrices::of(&adapter, adapter.features()).is_some() {
                descriptor.required_features = Matrices::FEATURES;
                // SAFETY: this accepts that wgpu may have faults in the feature. It is used only in
                // a size that the adapter offers, and only once it has given right results.
                descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
            }
        }
        descriptor.required_limits = match self.default_limits {
            true => wgpu::Limits::defaults().or_worse_values_from(&adapter.limits()),
            false => adapter.limits(),
        };
        let (device, queue) = block_on(adapter.request_device(&descriptor)).map_err(|error| {
            DeviceError::Failed(format!("{} did not open: {error}", adapter.get_info().name))
        })?;
        let faults = Faults::watching(&device);
        let limits = WgpuLimits {
            static_shapes: self.static_shapes,
            unpacks_subnormals: !self.baseline,
            matrices: Matrices::of(&adapter, device.features()),
            ..WgpuLimits::of(device.features(), &device.limits())
        };
        let wgpu = Wgpu::start(device, queue, faults, limits)?;
        if !self.unchecked_driver {
            driver_check::run(&wgpu.gpu, &wgpu.submitter)?;
        }
        Ok(wgpu)
    }
}

fn find_adapter(index: usize) -> Result<wgpu::Adapter, DeviceError> {
    // Making an instance panics on a platform for which wgpu has no back end.
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Err(DeviceError::Missing(NO_ADAPTER.into()));
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::PRIMARY;
    // A debug build would otherwise load validation layers. `WGPU_VALIDATION=1` still does.
    descriptor.flags = wgpu::InstanceFlags::empty();
    // wgpu would fall back to FXC, which takes minutes over a program of any size.
    descriptor.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::default_dynamic_dxc();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    });
    let last = adapters.len().checked_sub(1);
    adapters.into_iter().nth(index).ok_or_else(|| {
        DeviceError::Missing(match last {
            None => NO_ADAPTER.into(),
            Some(last) => format!("the wgpu adapter's index is {index}, but the last is {last}"),
        })
    })
}
