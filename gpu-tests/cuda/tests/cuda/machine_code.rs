//! What NVIDIA's own compiler makes of the kernels, for GPUs that are not here.
//!
//! A process has one NVRTC and one emulated architecture, so each check runs in a child. The
//! emulated driver loads real machine code, and holds it to that architecture's shared memory.

use std::{env, fs, path::PathBuf, process::Command};

use heedful::{
    Attention, Bucket, DType, Spec,
    backend::{Kernels, Operation, Tiles},
    hal::{
        Device, DeviceError,
        cuda::{Cuda, CudaSource},
    },
    limits::MAX_HEAD_DIM,
};

use crate::{Outcome, runtime};

/// The variable that makes this program a child, and names its job.
pub const JOB: &str = "HEEDFUL_CUDA_TEST_JOB";

fn toolkit() -> Outcome<PathBuf> {
    Ok(env::var_os("HEEDFUL_CUDA_TOOLKIT").ok_or("HEEDFUL_CUDA_TOOLKIT is not set")?.into())
}

fn stdout_of(command: &mut Command) -> Outcome<String> {
    let output = command.output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn spawn(job: &str, sm: u32) -> Outcome {
    let libraries = format!("{}/lib:{}", toolkit()?.display(), env::var("LD_LIBRARY_PATH")?);
    let mut child = Command::new(env::current_exe()?);
    child.env(JOB, job).env("HEEDFUL_EMULATED_SM", sm.to_string());
    stdout_of(child.env("LD_LIBRARY_PATH", libraries)).map(drop)
}

pub fn run_job(job: &str) -> Outcome {
    match job {
        "compile" => compile_every_family(),
        "tiles" => check_tiles(),
        "refuse" => {
            let error = Cuda::new().unwrap_err();
            assert!(matches!(&error, DeviceError::Unsupported(why) if why.contains("is sm_75")));
            Ok(())
        }
        _ => {
            let image = image_of(&CudaSource::new("extern \"C\" __global__ void f() {}", "f", 32))?;
            assert!(String::from_utf8_lossy(&image).contains(".target sm_121"));
            Ok(())
        }
    }
}

pub fn every_family_compiles_for_sm_80() -> Outcome {
    spawn("compile", 80)
}

pub fn every_family_compiles_for_sm_90() -> Outcome {
    spawn("compile", 90)
}

pub fn every_family_compiles_for_sm_120() -> Outcome {
    spawn("compile", 120)
}

pub fn every_head_size_has_tiles_that_fit_the_smallest_gpu() -> Outcome {
    spawn("tiles", 86)
}

pub fn an_old_gpu_is_refused_and_a_future_one_gets_ptx() -> Outcome {
    spawn("refuse", 75)?;
    spawn("ptx", 190)
}

/// Compiles through the device, and takes the result from its disk cache.
fn image_of(source: &CudaSource) -> Outcome<Vec<u8>> {
    const HEADER_BYTES: usize = 48;
    let dir = tempfile::tempdir()?;
    let cuda = Cuda::builder().cache_dir(dir.path()).build()?;
    assert!(cuda.info().driver.ends_with("NVRTC 13.0"), "{}", cuda.info().driver);
    match cuda.compile(source) {
        // The emulated driver has no compiler for PTX.
        Err(DeviceError::Failed(_)) if cuda.limits().sm > 121 => {}
        loaded => drop(loaded?),
    }
    let entry = fs::read_dir(&dir)?.next().ok_or("nothing was cached")??;
    Ok(fs::read(entry.path())?.split_off(HEADER_BYTES))
}

fn compile_every_family() -> Outcome {
    let (cuda, bucket) = (Cuda::new()?, Bucket::new(64, 4096, 4096, 1 << 18));
    let sources = |operation, spec| -> Outcome<Vec<CudaSource>> {
        let keys = CudaSource::keys(&cuda, operation, &spec, &bucket, &Tiles::default())?;
        keys.iter().map(|key| Ok(CudaSource::source(&cuda, key)?)).collect()
    };
    for spec in [Spec::new(12, 12, 64, DType::F16), Spec::new(32, 8, 128, DType::BF16).paged(16)] {
        for source in &sources(Operation::Attend, spec)?[..2] {
            check_tensor_core_code(source).map_err(|error| format!("{spec:?}: {error:?}"))?;
        }
    }
    let with_all = |spec: Spec| {
        let spec = spec.paged(7).with_kv_dtype(DType::F8E4M3);
        spec.with_softcap().with_sinks().with_alibi().with_mask().with_bias()
    };
    let (half, single) = (Spec::new(6, 2, 256, DType::F16), Spec::new(6, 2, 75, DType::F32));
    for (operation, spec) in [
        (Operation::Attend, with_all(half)),
        (Operation::Attend, with_all(single)),
        (Operation::AppendKeys, with_all(half)),
        (Operation::Merge, half),
    ] {
        sources(operation, spec)?.iter().try_for_each(|source| image_of(source).map(drop))?;
    }
    Ok(())
}

fn check_tensor_core_code(source: &CudaSource) -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, image_of(source)?)?;
    let code = stdout_of(Command::new(toolkit()?.join("bin/nvdisasm")).arg("-c").arg(file.path()))?;
    let has = |opcode| code.split([' ', '.', '\t']).any(|word| word == opcode);
    for wanted in ["HMMA", "LDSM", "LDGSTS"] {
        has(wanted).then_some(()).ok_or(format!("there is no {wanted}"))?;
    }
    // A store to local memory is a spill, or an array that did not stay in registers.
    Ok((!has("STL")).then_some(()).ok_or(format!("{} threads spill", source.threads))?)
}

fn check_tiles() -> Outcome {
    let runtime = runtime()?;
    assert_eq!(runtime.device().limits().shared_bytes, 99 << 10);
    for dtype in [DType::F32, DType::F16] {
        for (dim, group) in (1..=MAX_HEAD_DIM).flat_map(|dim| [1, 5, 128].map(|group| (dim, group)))
        {
            let plain = Spec::new(group, 1, dim, dtype);
            for spec in
                [plain, plain.with_kv_dtype(DType::F32), plain.with_v_head_dim(MAX_HEAD_DIM)]
            {
                Attention::new(&runtime, spec)?;
            }
        }
    }
    Ok(())
}
