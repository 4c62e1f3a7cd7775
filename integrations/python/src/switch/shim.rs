//! The part of PyTorch's stable C interface that the switch needs, as of PyTorch 2.13.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    mem, ptr, slice,
    sync::OnceLock,
};

use heedful::{DType, Error};
use libloading::Library;

use crate::{
    array::{Array, Axes, Element, HOST},
    library::Torch,
    openmp::OpenMp,
};

/// The version of the interface that the calls below follow.
const ABI: u64 = 2 << 56 | 13 << 48;

type Handle = *mut c_void;
type Text = *const c_char;
/// An argument or a result of an operator. An optional one is 0, or points to another.
pub type Word = u64;
pub type Kernel = unsafe extern "C-unwind" fn(stack: *mut Word, arguments: u64, results: u64);

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Shim {
            pub openmp: Option<OpenMp>,
            $($field: unsafe extern "C-unwind" fn($($argument),*) -> $result,)*
        }

        /// # Safety
        ///
        /// The library must be PyTorch's, and stay loaded.
        unsafe fn find(library: &Library, openmp: Option<OpenMp>) -> Result<Shim, libloading::Error> {
            // SAFETY: these are the types in PyTorch's headers, which it promises to keep.
            unsafe { Ok(Shim { openmp, $($field: *library.get(stringify!($symbol).as_bytes())?,)* }) }
        }
    };
}

// Those that give an `i32` give 0 for success, unless they take nothing.
functions! {
    open_library = aoti_torch_library_init_impl(Text, Text, Text, u32, *mut Handle) -> i32;
    implement = torch_library_impl(Handle, Text, Kernel, u64) -> i32;
    close_library = aoti_torch_delete_library_object(Handle) -> i32;
    dispatch = torch_call_dispatcher(Text, Text, *mut Word, u64) -> i32;
    free_word = torch_delete_stable_ivalue(*mut Word) -> i32;
    last_error = torch_exception_get_what_without_backtrace() -> Text;
    check = aoti_torch_check(bool, Text, Text, u32, Text) -> ();
    threads = torch_get_num_threads(*mut u32) -> i32;
    share = aoti_torch_new_tensor_handle(Handle, *mut Handle) -> i32;
    free = aoti_torch_delete_tensor_object(Handle) -> i32;
    rank = aoti_torch_get_dim(Handle, *mut i64) -> i32;
    sizes = aoti_torch_get_sizes(Handle, *mut *const i64) -> i32;
    strides = aoti_torch_get_strides(Handle, *mut *const i64) -> i32;
    dtype = aoti_torch_get_dtype(Handle, *mut i32) -> i32;
    data = torch_get_const_data_ptr(Handle, *mut *mut u8) -> i32;
    empty = aoti_torch_empty_strided(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> i32;
    cpu = aoti_torch_device_type_cpu() -> i32;
    float16 = aoti_torch_dtype_float16() -> i32;
    bfloat16 = aoti_torch_dtype_bfloat16() -> i32;
    float32 = aoti_torch_dtype_float32() -> i32;
    own_kernel = aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
        Handle, Handle, Handle, f64, i32, *const Handle, *const f64, *mut Handle, *mut Handle
    ) -> i32;
}

static SHIM: OnceLock<Shim> = OnceLock::new();

pub fn load(torch: &Torch) -> heedful::Result<()> {
    // SAFETY: Python has loaded the module already, so no initialiser runs, and never unloads it.
    let found = unsafe { Library::new(&torch.extension).and_then(|x| find(&x, torch.openmp)) };
    let lacks = |why| Error::Unsupported(format!("the switch needs PyTorch 2.13 or later: {why}"));
    found.map(|shim| _ = SHIM.set(shim)).map_err(lacks)
}

pub fn shim() -> &'static Shim {
    SHIM.get().expect("it is loaded before a kernel is registered")
}

/// Calls a function whose last argument is its result.
fn result<T>(mut value: T, call: impl FnOnce(&Shim, &mut T) -> i32) -> heedful::Result<T> {
    if call(shim(), &mut value) == 0 {
        return Ok(value);
    }
    // SAFETY: the text is valid until this thread's next failure.
    Err(Error::Invalid(unsafe { CStr::from_ptr((shim().last_error)()) }.to_string_lossy().into()))
}

/// Throws a C++ exception, which Python sees as a `RuntimeError`.
pub fn throw(error: &Error) {
    let message = CString::new(error.to_string()).unwrap_or_default();
    // SAFETY: the texts end in nul, and every frame up to PyTorch's may be unwound.
    unsafe {
        (shim().check)(false, c"attention".as_ptr(), c"heedful".as_ptr(), 0, message.as_ptr())
    }
}

pub fn threads() -> heedful::Result<usize> {
    // SAFETY: the pointer is to a local.
    result(0, |shim, count| unsafe { (shim.threads)(count) }).map(|count| count as usize)
}

/// A kernel that stands in for one of PyTorch's on the CPU, until this is dropped.
pub struct Registration(Handle);

// SAFETY: the dispatcher locks itself while kernels are added and removed.
unsafe impl Send for Registration {}
// SAFETY: a shared one offers nothing.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    ///
    /// `kernel` must take and give what the schema of `operator` says.
    pub unsafe fn new(operator: &CStr, kernel: Kernel) -> heedful::Result<Self> {
        let [space, key, file] = [c"aten", c"CPU", c"heedful"].map(CStr::as_ptr);
        // SAFETY: the texts are static, and the caller vouches for the kernel.
        unsafe {
            let open = |shim: &Shim, new: &mut _| (shim.open_library)(space, key, file, 0, new);
            let library = Self(result(ptr::null_mut(), open)?);
            result((), |shim, ()| (shim.implement)(library.0, operator.as_ptr(), kernel, ABI))?;
            Ok(library)
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (shim().close_library)(self.0) };
    }
}

/// The value of an optional argument.
///
/// # Safety
///
/// The word must be an optional argument that has not been taken yet.
unsafe fn take_optional(word: Word) -> Option<Word> {
    let boxed = ptr::with_exposed_provenance_mut::<Word>(word as usize);
    // SAFETY: a kernel owns its arguments.
    unsafe { boxed.as_ref().copied().inspect(|_| _ = (shim().free_word)(boxed)) }
}

/// A reference to a CPU tensor.
pub struct Tensor(Handle);

impl Tensor {
    /// # Safety
    ///
    /// The word must be a CPU tensor that the caller owns.
    unsafe fn take(word: Word) -> Self {
        Self(ptr::with_exposed_provenance_mut(word as usize))
    }

    pub fn into_word(self) -> Word {
        mem::ManuallyDrop::new(self).0.expose_provenance() as Word
    }

    fn empty(shape: &[i64], strides: &[i64], dtype: i32) -> heedful::Result<Self> {
        let (rank, shape, strides) =
            (shape.len().min(strides.len()), shape.as_ptr(), strides.as_ptr());
        // SAFETY: both arrays have that many axes.
        let empty = |shim: &Shim, new: &mut _| unsafe {
            (shim.empty)(rank as i64, shape, strides, dtype, (shim.cpu)(), 0, new)
        };
        result(ptr::null_mut(), empty).map(Self)
    }

    /// A new tensor, and its first element.
    pub fn empty_f32(shape: [usize; 3], strides: [usize; 3]) -> heedful::Result<(Self, *mut f32)> {
        let [shape, strides] = [shape, strides].map(|axes| axes.map(|axis| axis as i64));
        // SAFETY: it gives a constant.
        let tensor = Self::empty(&shape, &strides, unsafe { (shim().float32)() })?;
        tensor.data().map(|data| (tensor, data.cast()))
    }

    /// Its sizes, its strides, and PyTorch's code for its type.
    fn layout(&self) -> heedful::Result<(&[i64], &[i64], i32)> {
        // SAFETY: the sizes and strides are the tensor's own, and live as long as it does.
        unsafe {
            let rank = result(0, |shim, rank| (shim.rank)(self.0, rank))? as usize;
            let sizes = result(ptr::null(), |shim, sizes| (shim.sizes)(self.0, sizes))?;
            let strides = result(ptr::null(), |shim, strides| (shim.strides)(self.0, strides))?;
            let dtype = result(0, |shim, code| (shim.dtype)(self.0, code))?;
            Ok((slice::from_raw_parts(sizes, rank), slice::from_raw_parts(strides, rank), dtype))
        }
    }

    fn data(&self) -> heedful::Result<*mut u8> {
        // SAFETY: the handle is ours, and the pointer is to a local.
        result(ptr::null_mut(), |shim, data| unsafe { (shim.data)(self.0, data) })
    }

    pub fn empty_like(&self) -> heedful::Result<Self> {
        // Finding an operator by its name would show in a short decode.
        let (sizes, strides, dtype) = self.layout()?;
        if is_dense(sizes, strides) {
            return Self::empty(sizes, strides, dtype);
        }
        // SAFETY: the operator takes a tensor and five options, which are all absent, and gives one.
        unsafe {
            let shared = Self(result(ptr::null_mut(), |shim, new| (shim.share)(self.0, new))?);
            let [name, overload] = [c"aten::empty_like", c""].map(CStr::as_ptr);
            let stack = result([shared.into_word(), 0, 0, 0, 0, 0], |shim, stack| {
                (shim.dispatch)(name, overload, stack.as_mut_ptr(), ABI)
            })?;
            Ok(Self::take(stack[0]))
        }
    }

    /// `None` if kernels cannot follow its strides.
    ///
    /// # Safety
    ///
    /// The result must not outlive the tensor.
    pub unsafe fn array(&self, name: &'static str) -> heedful::Result<Option<Array>> {
        let (sizes, strides, code) = self.layout()?;
        let Shim { float32, bfloat16, float16, .. } = *shim();
        let types = [(float32, DType::F32), (bfloat16, DType::BF16), (float16, DType::F16)];
        // SAFETY: each function gives a constant.
        let Some((_, dtype)) = types.into_iter().find(|(own, _)| code == unsafe { own() }) else {
            return Err(Error::Unsupported(format!("{name} is not float32, float16 or bfloat16")));
        };
        // SAFETY: the memory is the tensor's own, and lives as long as it does.
        Ok(unsafe { Array::new(name, (Element::Known(dtype), HOST), self.data()?, sizes, strides) })
    }
}

/// Whether the elements fill their memory with no gap or repeat, in some order of the axes.
fn is_dense(sizes: &[i64], strides: &[i64]) -> bool {
    let mut axes: Axes<_> = strides.iter().zip(sizes).filter(|(_, size)| **size != 1).collect();
    axes.sort_unstable();
    let outward = |inner, (&stride, size): (&i64, &i64)| (stride == inner).then(|| inner * size);
    axes.into_iter().try_fold(1, outward).is_some()
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (shim().free)(self.0) };
    }
}

/// The arguments of `aten::_scaled_dot_product_flash_attention_for_cpu`.
pub struct Arguments {
    pub qkv: [Tensor; 3],
    pub dropout_p: f64,
    pub is_causal: bool,
    pub attn_mask: Option<Tensor>,
    pub scale: Option<f64>,
}

impl Arguments {
    /// # Safety
    ///
    /// The words must be that operator's arguments, which have not been taken yet.
    pub unsafe fn take([q, k, v, dropout_p, is_causal, attn_mask, scale]: [Word; 7]) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                qkv: [q, k, v].map(|word| Tensor::take(word)),
                dropout_p: f64::from_bits(dropout_p),
                is_causal: is_causal != 0,
                attn_mask: take_optional(attn_mask).map(|word| Tensor::take(word)),
                scale: take_optional(scale).map(f64::from_bits),
            }
        }
    }

    /// Runs PyTorch's own kernel, which this reaches without the dispatcher.
    pub fn pass_back(&self) -> heedful::Result<[Tensor; 2]> {
        let ([q, k, v], causal) = (&self.qkv, self.is_causal.into());
        let mask = self.attn_mask.as_ref().map_or(ptr::null(), |mask| &raw const mask.0);
        let scale = self.scale.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the function only borrows its arguments, and gives two new tensors.
        let results = result([ptr::null_mut(); 2], |shim, [out, lse]| unsafe {
            (shim.own_kernel)(q.0, k.0, v.0, self.dropout_p, causal, mask, scale, out, lse)
        });
        results.map(|results| results.map(Tensor))
    }
}
