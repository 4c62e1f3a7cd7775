//! Compiles WGSL for an RDNA 3 GPU with Mesa's RADV, which needs no GPU for that.
//!
//! wgpu cannot open such a driver, so this translates as wgpu would and calls Vulkan itself. RADV
//! prints what it makes, and takes its settings from the environment, so it runs in a child.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
    process::{Command, Stdio},
};

use ash::vk;
use naga::{
    AddressSpace, Module,
    back::spv,
    proc::{BoundsCheckPolicies, BoundsCheckPolicy},
    valid::{Capabilities, ValidationFlags, Validator},
};

use crate::Outcome;

/// The variable that makes this program the child.
pub const CHILD: &str = "HEEDFUL_RADV_CHILD";
/// The one that names the folder of `libvulkan_radeon.so` and its manifest.
pub const DRIVER: &str = "HEEDFUL_RADV";

/// A program's machine code, and then its statistics.
pub struct Listing(String);

impl Listing {
    pub fn of(code: &str) -> Outcome<Self> {
        let driver = PathBuf::from(env::var(DRIVER)?);
        let libraries = format!("{}:{}", driver.display(), env::var("LD_LIBRARY_PATH")?);
        let mut child = Command::new(env::current_exe()?)
            .envs([(CHILD, "1"), ("RADV_FORCE_FAMILY", "navi31"), ("LD_LIBRARY_PATH", &libraries)])
            .env("RADV_DEBUG", "shaders,shaderstats,nocache")
            .env("VK_ICD_FILENAMES", driver.join("radeon_icd.json"))
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        child.stdin.take().expect("stdin is piped").write_all(code.as_bytes())?;
        let output = child.wait_with_output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        match log.rsplit_once("disasm:").filter(|_| output.status.success()) {
            Some((_, listing)) => Ok(Self(listing.into())),
            None => Err(log.into()),
        }
    }

    /// Its instructions and labels, in order.
    pub fn lines(&self) -> Vec<&str> {
        let label = |line| str::strip_suffix(line, ':').filter(|label| label.starts_with("BB"));
        let instruction = |line| str::split_once(line, ';').map(|(text, _)| text.trim());
        self.0.lines().filter_map(|line| label(line).or(instruction(line))).collect()
    }

    pub fn figure(&self, name: &str) -> Outcome<usize> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        Ok(value.ok_or(format!("RADV gives no {name}"))?.parse()?)
    }
}

/// The child's work: it builds a pipeline of the WGSL on its standard input.
pub fn build_pipeline() -> Outcome {
    let code = io::read_to_string(io::stdin())?;
    let module =
        naga::front::wgsl::parse_str(&code).map_err(|error| error.emit_to_string(&code))?;
    let words = translate(&module)?;
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    // SAFETY: every structure outlives the call that it is given to. Nothing is run, and the
    // process ends without destroying anything.
    unsafe {
        let entry = ash::Entry::load()?;
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        let instance = entry.create_instance(&info, None)?;
        let gpu = instance.enumerate_physical_devices()?[0];
        let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues);
        let device = instance.create_device(gpu, &info, None)?;

        let [storage, params] = bindings(&module).map(|bindings| {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            device.create_descriptor_set_layout(&info, None)
        });
        let sets = [storage?, params?];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
        let layout = device.create_pipeline_layout(&info, None)?;
        let info = vk::ShaderModuleCreateInfo::default().code(&words);
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(device.create_shader_module(&info, None)?)
            .name(c"main");
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
        let built = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
        std::mem::forget(entry);
        Ok(built.map(drop).map_err(|(_, error)| error)?)
    }
}

/// With the options that wgpu gives a trusted module, on a device that bounds its own buffers.
fn translate(module: &Module) -> Outcome<Vec<u32>> {
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(module);
    let info = info.map_err(|error| format!("{error:?}"))?;
    let options = spv::Options {
        lang_version: (1, 6),
        force_loop_bounding: false,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        bounds_check_policies: BoundsCheckPolicies {
            index: BoundsCheckPolicy::Restrict,
            buffer: BoundsCheckPolicy::Unchecked,
            ..Default::default()
        },
        ..Default::default()
    };
    Ok(spv::write_vec(module, &info, &options, None)?)
}

/// Those of each of the two groups.
fn bindings(module: &Module) -> [Vec<vk::DescriptorSetLayoutBinding<'static>>; 2] {
    let mut groups = [Vec::new(), Vec::new()];
    for (_, variable) in module.global_variables.iter() {
        let Some(place) = &variable.binding else { continue };
        let kind = match variable.space {
            AddressSpace::Uniform => vk::DescriptorType::UNIFORM_BUFFER,
            _ => vk::DescriptorType::STORAGE_BUFFER,
        };
        let binding = vk::DescriptorSetLayoutBinding::default()
            .binding(place.binding)
            .descriptor_type(kind)
            .descriptor_count(1)
            .stage_flags(vk::ShaderStageFlags::COMPUTE);
        groups[place.group as usize].push(binding);
    }
    groups
}
