//! Finding a copy of NVRTC whose output the driver can load.

use std::{
    collections::BTreeSet,
    env,
    ffi::{c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use super::library::{Version, library};
use crate::DeviceError;

pub(super) type Unit = *mut c_void;
type Strings = *const *const c_char;

library! {
    /// The part of `nvrtc.h` that we use.
    Api {
        nvrtcVersion(*mut c_int, *mut c_int);
        nvrtcGetNumSupportedArchs(*mut c_int);
        nvrtcGetSupportedArchs(*mut c_int);
        nvrtcCreateProgram(*mut Unit, *const c_char, *const c_char, c_int, Strings, Strings);
        nvrtcCompileProgram(Unit, c_int, Strings);
        nvrtcDestroyProgram(*mut Unit);
        nvrtcGetProgramLogSize(Unit, *mut usize);
        nvrtcGetProgramLog(Unit, *mut c_char);
        nvrtcGetCUBINSize(Unit, *mut usize);
        nvrtcGetCUBIN(Unit, *mut c_char);
        nvrtcGetPTXSize(Unit, *mut usize);
        nvrtcGetPTX(Unit, *mut c_char);
    }
}

pub(super) struct Nvrtc {
    pub api: Api,
    pub version: Version,
    /// NVRTC opens this by name when it compiles, and so finds it only if it is loaded already.
    _builtins: Vec<libloading::Library>,
}

/// The first copy that fits `driver`. It stays loaded, and serves every later device.
///
/// A bare name finds what the process has loaded, such as PyTorch's copy, and then the library path.
pub(super) fn find(driver: Version, dirs: &[PathBuf]) -> Result<&'static Nvrtc, DeviceError> {
    static FOUND: Mutex<Option<&'static Nvrtc>> = Mutex::new(None);
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(nvrtc) = *found {
        return Ok(nvrtc);
    }
    let majors = Version::OLDEST.major..=driver.major;
    let versioned = majors.clone().rev().map(|major| match cfg!(windows) {
        true => format!("nvrtc64_{major}0_0.dll"),
        false => format!("libnvrtc.so.{major}"),
    });
    let names = Vec::from_iter(["libnvrtc.so".into()].into_iter().chain(versioned));
    let dirs = [PathBuf::new()].into_iter().chain(dirs.iter().cloned()).chain(usual_dirs());
    let mut copies = dirs.flat_map(|dir| names.iter().filter_map(move |name| open(&dir, name)));
    let nvrtc = copies.find(|nvrtc| majors.contains(&nvrtc.version.major)).ok_or_else(|| {
        let (oldest, major) = (Version::OLDEST, driver.major);
        let suffix = if major == oldest.major { "-cu12" } else { "" };
        DeviceError::Missing(format!(
            "the driver has CUDA {driver}, but no NVRTC from {oldest} to {major}.x was found: \
             install that toolkit, or `pip install 'nvidia-cuda-nvrtc{suffix}=={major}.*'` in the \
             virtual environment that is active"
        ))
    })?;
    Ok(*found.insert(Box::leak(Box::new(nvrtc))))
}

fn open(dir: &Path, name: &str) -> Option<Nvrtc> {
    let mut version = Version::default();
    // SAFETY: the names are NVRTC's, in folders that the user already trusts for code.
    unsafe {
        let api = Api::open(dir.join(name).as_os_str()).ok()?;
        (api.nvrtcVersion)(&mut version.major, &mut version.minor);
        let start = if cfg!(windows) { "nvrtc-builtins" } else { "libnvrtc-builtins.so" };
        let homes = [dir.to_owned()].into_iter().chain(loaded_dirs());
        let builtins = homes.flat_map(|home| entries(&home, start));
        let builtins = builtins.filter_map(|path| libloading::Library::new(path.as_os_str()).ok());
        Some(Nvrtc { api, version, _builtins: builtins.collect() })
    }
}

/// The folders of the copies that this process has loaded, which a bare name does not tell.
fn loaded_dirs() -> BTreeSet<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let dir_of = |line: &str| {
        let (dir, name) = line[line.find('/')?..].rsplit_once('/')?;
        name.starts_with("libnvrtc.so").then(|| dir.into())
    };
    String::from_utf8_lossy(&maps).lines().filter_map(dir_of).collect()
}

/// Where NVIDIA's wheels and toolkits put it, for each Python and toolkit in the environment.
fn usual_dirs() -> impl Iterator<Item = PathBuf> {
    // A relative entry would let the working directory supply code.
    let listed = |name| {
        let paths = Vec::from_iter(env::split_paths(&env::var_os(name).unwrap_or_default()));
        paths.into_iter().filter(|path| path.is_absolute())
    };
    let on_path = listed("PATH").filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = ["VIRTUAL_ENV", "CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(listed);
    let prefixes = prefixes.chain(on_path).chain(cfg!(unix).then(|| "/usr/local/cuda".into()));
    listed("PYTHONPATH").flat_map(wheel_dirs).chain(prefixes.flat_map(|prefix| {
        let pythons = entries(&prefix.join("lib"), "python3");
        let sites = pythons.flat_map(|dir| [dir.join("site-packages"), dir.join("dist-packages")]);
        sites.flat_map(wheel_dirs).chain([prefix.join("lib64"), prefix.join("lib")])
    }))
}

/// The wheels for CUDA 12 have `nvidia/cuda_nvrtc`, and later ones `nvidia/cu13` and so on.
fn wheel_dirs(site_packages: PathBuf) -> impl Iterator<Item = PathBuf> {
    entries(&site_packages.join("nvidia"), "cu").map(|package| package.join("lib"))
}

/// The entries of `dir` whose names have this start, in order.
fn entries(dir: &Path, start: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = fs::read_dir(dir).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths = Vec::from_iter(named.map(|entry| entry.path()));
    paths.sort();
    paths.into_iter()
}
