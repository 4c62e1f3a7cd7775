//! What NVIDIA's own compiler makes of the kernels, for GPUs that are not here.
//!
//! A process has one NVRTC and one emulated architecture, so each check runs in a child. The
//! emulated driver loads real machine code, and holds it to that architecture's shared memory.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use heedful::{
    Bucket, DType, KvFormat, Spec,
    backend::{Kernels, Operation, Tiles},
    hal::{
        Device, DeviceError,
        cuda::{Cuda, CudaSource},
    },
};
use libloading::Library;

use crate::{
    Outcome, linear,
    main_loop::{Dialect, count, main_loop},
};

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

fn child(job: &str) -> Outcome<Command> {
    let mut child = Command::new(env::current_exe()?);
    child.env(JOB, job);
    Ok(child)
}

fn spawn(job: &str, sm: u32) -> Outcome {
    let libraries = format!("{}/lib:{}", toolkit()?.display(), env::var("LD_LIBRARY_PATH")?);
    let settings = [("HEEDFUL_EMULATED_SM", sm.to_string()), ("LD_LIBRARY_PATH", libraries)];
    print!("{}", stdout_of(child(job)?.envs(settings))?);
    Ok(())
}

pub fn run_job(job: &str) -> Outcome {
    let empty = CudaSource::new("extern \"C\" __global__ void f() {}", "f", 32);
    match job {
        "compile" => compile_every_family()?,
        "count" => count_instructions()?,
        "linear" => {
            for source in linear::real_sources(&Cuda::new()?)? {
                let listing = listing_of(&source)?;
                assert_eq!(local_accesses(&lines(&listing)), 0, "{} spills", source.entry);
            }
        }
        "refuse" => {
            let error = Cuda::new().unwrap_err();
            assert!(matches!(&error, DeviceError::Unsupported(why) if why.contains("is sm_75")));
        }
        "ptx" => assert!(String::from_utf8_lossy(&image_of(&empty)?).contains(".target sm_121")),
        "empty" => drop(image_of(&empty)?),
        "preloaded" => {
            // SAFETY: this is NVIDIA's library, loaded as PyTorch loads it: by its path, alone.
            let _nvrtc = unsafe { Library::new(toolkit()?.join("lib/libnvrtc.so.13")) }?;
            image_of(&empty)?;
        }
        "describe" => print!("{}", Cuda::new()?.info().driver),
        other => return Err(format!("there is no job {other}").into()),
    }
    Ok(())
}

pub fn every_family_compiles_for_sm_80() -> Outcome {
    spawn("compile", 80)
}

pub fn every_family_compiles_for_sm_120() -> Outcome {
    spawn("compile", 120)
}

pub fn the_main_loops_are_short_on_sm_90() -> Outcome {
    spawn("count", 90)
}

pub fn linear_attention_keeps_its_state_in_registers() -> Outcome {
    spawn("linear", 90)
}

pub fn an_old_gpu_is_refused_and_a_future_one_gets_ptx() -> Outcome {
    spawn("refuse", 75)?;
    spawn("ptx", 190)
}

fn emulator_dir() -> Outcome<PathBuf> {
    let folders = env::var("LD_LIBRARY_PATH")?;
    Ok(env::split_paths(&folders).find(|dir| dir.join("kernel.h").exists()).ok_or("no emulator")?)
}

pub fn the_driver_wins_over_the_toolkits_stub() -> Outcome {
    let (dir, emulator) = (tempfile::tempdir()?, emulator_dir()?.join("libcuda.so"));
    symlink(&emulator, dir.path().join("libcuda.so.1"))?;
    // Like the toolkit's, it has the driver's name and every function, and each of them fails.
    let symbols = stdout_of(Command::new("nm").args(["-D", "--defined-only"]).arg(&emulator))?;
    let names = symbols.split_whitespace().filter(|name| name.starts_with("cu"));
    let stub = String::from_iter(names.map(|name| format!("int {name}() {{ return 34; }}\n")));
    fs::write(dir.path().join("stub.c"), stub)?;
    let options = "-shared -fPIC -Wl,-soname,libcuda.so.1 stub.c -o libcuda.so".split(' ');
    stdout_of(Command::new("gcc").args(options).current_dir(&dir))?;

    let folders = env::join_paths([dir.path(), &emulator_dir()?])?;
    let found = stdout_of(child("describe")?.env("LD_LIBRARY_PATH", folders))?;
    assert!(found.starts_with("CUDA 13.0"), "{found}");
    Ok(())
}

pub fn the_nvrtc_that_fits_the_driver_is_found_among_pythons_packages() -> Outcome {
    let (dir, toolkit) = (tempfile::tempdir()?, toolkit()?);
    let emulator = emulator_dir()?;
    let link = |target: &Path, at: &str| {
        let at = dir.path().join(at);
        fs::create_dir_all(at.parent().unwrap()).and_then(|()| symlink(target, at))
    };
    // The real 13 is tried first, and the stand-in calls itself 12.
    link(&emulator.join("libcuda.so"), "driver/libcuda.so")?;
    link(&toolkit, "lib/python3.12/site-packages/nvidia/cu13")?;
    link(
        &emulator.join("libnvrtc.so"),
        "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    )?;
    let run = |job, driver| {
        let settings =
            [("LD_LIBRARY_PATH", dir.path().join("driver")), ("VIRTUAL_ENV", dir.path().into())];
        stdout_of(child(job)?.envs(settings).env("HEEDFUL_EMULATED_CUDA", driver))
    };
    let found = run("describe", "12")?;
    assert!(found.starts_with("CUDA 12.0, NVRTC 12."), "{found}");
    run("empty", "13")?;
    // A copy that the process has loaded serves too, wherever it lies.
    stdout_of(child("preloaded")?.env("LD_LIBRARY_PATH", dir.path().join("driver"))).map(drop)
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

/// The programs of a bucket with this many keys: for attention, prefill's and then decode's.
fn sources(operation: Operation, spec: Spec, keys: usize) -> Outcome<Vec<CudaSource>> {
    let (cuda, bucket) = (Cuda::new()?, Bucket::new(64, 4096, 4096, keys));
    let keys = CudaSource::keys(&cuda, operation, &spec, &bucket, &Tiles::default())?;
    keys.iter().map(|key| Ok(CudaSource::source(&cuda, key)?)).collect()
}

const SASS: Dialect = Dialect {
    is_label: |line| line.starts_with(".L_x_"),
    jump: |line| {
        let (_, label) = line.split_once("`(").filter(|_| count(&[line], "BRA") == 1)?;
        Some((label.strip_suffix(')')?, line.starts_with("BRA `")))
    },
    product: "HMMA",
    needed: &["HMMA", "LDGSTS", "BAR.", "STS.128"],
};

/// The instructions and labels of nvdisasm's listing, in order.
fn lines(listing: &str) -> Vec<&str> {
    fn line(text: &str) -> Option<&str> {
        let label = text.strip_suffix(':').filter(|label| (SASS.is_label)(label));
        let instruction = text.trim_start().strip_prefix("/*").and_then(|x| x.split_once("*/"));
        label.or(instruction.and_then(|(_, rest)| Some(rest.split_once(';')?.0.trim())))
    }
    listing.lines().filter_map(line).collect()
}

fn listing_of(source: &CudaSource) -> Outcome<String> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, image_of(source)?)?;
    stdout_of(Command::new(toolkit()?.join("bin/nvdisasm")).arg("-c").arg(file.path()))
}

fn local_accesses(lines: &[&str]) -> usize {
    count(lines, "STL") + count(lines, "LDL")
}

/// The instructions of a tensor-core kernel's main loop, and how many of them are `HMMA`.
fn measure(source: &CudaSource) -> Outcome<(usize, usize)> {
    let listing = listing_of(source)?;
    let (all, prelude) = (lines(&listing), source.text.split("using Q").nth(1).unwrap());
    let (main, name) = (main_loop(&all, &SASS), &prelude[..prelude.find("// ").unwrap()]);
    for wanted in ["HMMA", "LDSM", "LDGSTS"] {
        assert_ne!(count(&main, wanted), 0, "there is no {wanted} with Q{name}");
    }
    // Local memory is for the totals of spans alone. Anything else there is a spill.
    let checked = if name.contains("JOINS_SPANS = true") { &main } else { &all };
    assert_eq!(local_accesses(checked), 0, "it spills with Q{name}");
    Ok((main.len(), count(&main, "HMMA")))
}

fn count_instructions() -> Outcome {
    let llama = Spec::new(32, 8, 128, DType::F16).paged(16);
    let measure =
        |spec, keys, index: usize| measure(&sources(Operation::Attend, spec, keys)?[index]);
    // The limits are a tenth over FlashAttention 2's counts.
    for (spec, keys, most) in [
        (llama, 1 << 16, 1010),
        (llama, 1 << 20, 1010),
        (Spec::new(16, 16, 128, DType::BF16), 1 << 16, 1010),
        (Spec::new(12, 12, 64, DType::BF16), 1 << 16, 1220),
        (Spec::new(32, 8, 64, DType::F16).paged(16), 1 << 20, 1220),
    ] {
        let (instructions, products) = measure(spec, keys, 0)?;
        let found = 256 * instructions / products;
        println!("prefill, heads of {}, {keys} keys: {found} for 256 HMMA", spec.head_dim);
        assert!(found <= most, "{spec:?} has {found} instructions for 256 HMMA");
    }
    let (f16, fp8) =
        (measure(llama, 1 << 16, 1)?, measure(llama.with_kv_dtype(DType::F8E4M3), 1 << 16, 1)?);
    println!("decode: {} in f16, and {} in fp8", f16.0, fp8.0);
    assert!(fp8.1 == f16.1 && 2 * fp8.0 <= 3 * f16.0, "fp8 has {fp8:?}, and f16 {f16:?}");
    let scaled = llama.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups: 1 });
    let bf16 = Spec::new(32, 8, 128, DType::BF16).paged(16);
    for spec in [scaled, llama.with_kv_format(KvFormat::Q4_0), bf16.with_kv_format(KvFormat::Q8_0)]
    {
        let found = measure(spec, 1 << 16, 1)?;
        println!("decode: {} in {:?}", found.0, spec.k_format);
        assert!(found.1 == f16.1 && 2 * found.0 <= 5 * f16.0, "{spec:?} has {found:?}");
    }

    let latent = Spec::new(128, 1, 576, DType::BF16).with_v_head_dim(512).paged(64);
    // These have no limit, but must not spill either.
    for spec in [
        latent,
        latent.with_key_lists(2048, 1),
        Spec::new(32, 4, 512, DType::BF16).paged(16),
        Spec::new(8, 4, 256, DType::F16).paged(16).with_kv_format(KvFormat::Q8_0),
        llama.with_kv_format(KvFormat::Q8_0),
    ] {
        // The program that finds a list's repeats comes first.
        measure(spec, 1 << 16, spec.key_lists.is_some().into())?;
    }
    Ok(())
}

/// Each source file, with each of its options on, once.
fn compile_every_family() -> Outcome {
    measure(
        &sources(Operation::Attend, Spec::new(32, 8, 128, DType::BF16).paged(16), 1 << 16)?[0],
    )?;
    let with_all = |spec: Spec| {
        let spec = spec.paged(7).with_kv_dtype(DType::F8E4M3).with_key_ranges(2);
        let spec = spec.with_k_format(KvFormat::Scaled { groups: 2 }).with_v_format(KvFormat::Q4_0);
        spec.with_softcap().with_sinks().with_alibi().with_mask().with_bias()
    };
    let [half, single] = [DType::F16, DType::F32].map(|dtype| with_all(Spec::new(6, 2, 32, dtype)));
    // Decode's kernel is prefill's, so prefill's programs are left out.
    for (operation, spec, skipped) in [
        (Operation::Attend, half, 2),
        (Operation::Attend, single.with_key_lists(600, 3), 0),
        (Operation::AppendKeys, half, 0),
        (Operation::AppendValues, half, 0),
        (Operation::Merge, half, 0),
    ] {
        sources(operation, spec, 1 << 16)?[skipped..]
            .iter()
            .try_for_each(|x| image_of(x).map(drop))?;
    }
    Ok(())
}
