//! One ggml in this process: its functions, and the check that its tensors are laid out as ours.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr::{self, NonNull},
    sync::LazyLock,
};

use heedful::{Error, KvType, Result, bail, ensure};

use crate::{
    loader::Library,
    tensor::{F16, F32, I32, Node},
};

const SCRATCH_BYTES: usize = 1 << 20;

/// The start of `ggml_compute_params`: one thread's part in a graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Params {
    pub thread: c_int,
    pub threads: c_int,
    work_bytes: usize,
    work: *mut c_void,
    pub pool: *mut c_void,
}

#[repr(C)]
struct InitParams {
    bytes: usize,
    memory: *mut c_void,
    no_alloc: bool,
}

type Context = *mut c_void;
type Graph = *mut c_void;

/// A ggml whose tensors are [`Node`]s.
pub struct Host {
    library: Library,
    pub barrier: unsafe extern "C" fn(pool: *mut c_void),
    type_name: unsafe extern "C" fn(u32) -> *const c_char,
    op_name: unsafe extern "C" fn(u32) -> *const c_char,
    has_reference_mode: bool,
    /// Whether attention's `src[4]`, `src[5]` and `op_params[4]` are what we take them for.
    pub has_sinks: bool,
    pub has_cell_lists: bool,
    pub has_top_k: bool,
}

impl Host {
    pub fn new(library: Library) -> Result<Self> {
        let has = |name| library.symbol(name).is_some();
        // SAFETY: these types are those of ggml's headers.
        let host = unsafe {
            Self {
                library,
                barrier: library.function(c"ggml_barrier")?,
                type_name: library.function(c"ggml_type_name")?,
                op_name: library.function(c"ggml_op_name")?,
                has_reference_mode: has(c"ggml_backend_cpu_set_use_ref"),
                has_sinks: has(c"ggml_flash_attn_ext_add_sinks"),
                has_cell_lists: has(c"ggml_flash_attn_ext_rows"),
                has_top_k: has(c"ggml_flash_attn_ext_set_n_kv_max"),
            }
        };
        for (kind, name) in [(F32, c"f32"), (F16, c"f16"), (I32, c"i32")] {
            ensure!(host.type_name(kind) == name, "its type {kind} is not {name:?}");
        }
        host.scratch()?.check_layout()?;
        Ok(host)
    }

    fn type_name(&self, kind: u32) -> &CStr {
        // SAFETY: names are static, and `kind` is a tensor's or older than this interface.
        unsafe { text((self.type_name)(kind)) }
    }

    /// Whether `node` is of the operator `name`. Numbers differ between versions, and one that is
    /// out of range must not reach ggml, so the names are read in order.
    pub fn is_op(&self, node: &Node, name: &CStr) -> bool {
        // SAFETY: the search ends at `name`, or at an operator that has always come after ours.
        let names = (0..).map(|op| unsafe { text((self.op_name)(op)) });
        let mut names = names.take_while(|&each| each != c"CROSS_ENTROPY_LOSS");
        names.position(|each| each == name) == Some(node.op as usize)
    }

    /// How a cache is stored. Forks give the numbers of types other meanings, so names decide.
    pub fn cache_type(&self, cache: &Node) -> Result<KvType> {
        // ggml has no tensors of scales, and otherwise spells our names but for one underscore.
        static KNOWN: LazyLock<Vec<(String, KvType)>> = LazyLock::new(|| {
            let unscaled = KvType::named().filter(|known| known.groups().is_none());
            unscaled.map(|known| (known.to_string().replace("f8", "f8_"), known)).collect()
        });
        let name = self.type_name(cache.kind).to_string_lossy();
        let Some((_, known)) = KNOWN.iter().find(|known| known.0 == name) else {
            bail!(
                "the cache type {name} is unknown. Use f16, q8_0 or q4_0, for example, with -ctk \
                 and -ctv in llama.cpp or OLLAMA_KV_CACHE_TYPE in Ollama"
            )
        };
        Ok(*known)
    }

    /// Whether ggml asks for its own plain loop, as its tests do for the side that they trust.
    ///
    /// # Safety
    ///
    /// `params` is this host's whole `ggml_compute_params`.
    pub unsafe fn wants_reference(&self, params: *const Params) -> bool {
        // SAFETY: where there is such a mode, its flag directly follows the fields that we name.
        self.has_reference_mode && unsafe { *params.add(1).cast::<u8>() != 0 }
    }

    pub fn scratch(&self) -> Result<Scratch<'_>> {
        type Init = unsafe extern "C" fn(InitParams) -> Context;
        // SAFETY: the types are those of ggml's headers, and the memory outlives the context.
        unsafe {
            let (init, free) = (c"ggml_init", self.library.function(c"ggml_free")?);
            let mut memory = vec![0u128; SCRATCH_BYTES / size_of::<u128>()];
            let (bytes, start) = (SCRATCH_BYTES, memory.as_mut_ptr().cast());
            let params = InitParams { bytes, memory: start, no_alloc: false };
            let context = self.library.function::<Init>(init)?(params);
            ensure!(!context.is_null(), "it has no room for another context");
            Ok(Scratch { host: self, context, free, memory })
        }
    }
}

/// # Safety
///
/// `text` is null or a static string.
unsafe fn text(text: *const c_char) -> &'static CStr {
    // SAFETY: the caller's.
    if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } }
}

/// A context of the host's, for a few small tensors of our own.
pub struct Scratch<'a> {
    host: &'a Host,
    context: Context,
    free: unsafe extern "C" fn(Context),
    memory: Vec<u128>,
}

impl Scratch<'_> {
    /// A contiguous tensor, which lives as long as this.
    pub fn tensor(&self, kind: u32, ne: [usize; 4]) -> Result<NonNull<Node>> {
        type New = unsafe extern "C" fn(Context, u32, c_int, *const usize) -> *mut Node;
        // SAFETY: the type is that of ggml's header.
        let tensor = unsafe {
            self.host.library.function::<New>(c"ggml_new_tensor")?(
                self.context,
                kind,
                4,
                ne.as_ptr(),
            )
        };
        NonNull::new(tensor).ok_or_else(|| Error::Invalid("it made no tensor".into()))
    }

    /// Has the host compute `node`, on this thread alone.
    ///
    /// # Safety
    ///
    /// The node is one of ours, with sources that suit its operator.
    pub unsafe fn compute(&self, node: NonNull<Node>) -> Result<()> {
        type New = unsafe extern "C" fn(Context, usize, bool) -> Graph;
        type Add = unsafe extern "C" fn(Graph, NonNull<Node>);
        type Compute = unsafe extern "C" fn(Context, Graph, c_int) -> c_int;
        let library = self.host.library;
        // SAFETY: the types are those of ggml's headers, and the caller vouches for the node.
        let status = unsafe {
            let graph = library.function::<New>(c"ggml_new_graph_custom")?(self.context, 16, false);
            library.function::<Add>(c"ggml_build_forward_expand")?(graph, node);
            library.function::<Compute>(c"ggml_graph_compute_with_ctx")?(self.context, graph, 1)
        };
        ensure!(status == 0, "it failed on a small node, with status {status}");
        Ok(())
    }

    /// Whether these could be what [`compute`](Self::compute) passed to an operator.
    pub fn explains(&self, params: &Params) -> bool {
        let holds = |at: *mut c_void| self.memory.as_ptr_range().contains(&at.cast_const().cast());
        let has_work = params.work_bytes < SCRATCH_BYTES && holds(params.work);
        (params.thread, params.threads) == (0, 1)
            && (params.work_bytes == 0 || has_work)
            && !(params.pool.is_null() || holds(params.pool))
    }

    /// Has the host make a node, and looks for each field where we have it.
    fn check_layout(&self) -> Result<()> {
        type Scale = unsafe extern "C" fn(Context, NonNull<Node>, f32) -> *const Node;
        type Get = unsafe extern "C" fn(&Node) -> *const u8;
        let (library, source) = (self.host.library, self.tensor(F32, [2, 3, 5, 7])?);
        // SAFETY: the types are those of ggml's headers. Whatever a tensor's layout, a `Node`'s worth
        // of bytes from its start lies in our memory, and no pointer in it is followed.
        let is_alike = unsafe {
            let node = &*library.function::<Scale>(c"ggml_scale")?(self.context, source, 0.25);
            (node.kind, node.ne, node.nb) == (F32, [2, 3, 5, 7], [4, 8, 24, 120])
                && self.host.is_op(node, c"SCALE")
                && node.op_params[0] == 0.25f32.to_bits()
                && ptr::eq(node.src[0], source.as_ptr())
                && node.check_known(1, 1).is_ok()
                && library.function::<Get>(c"ggml_get_data")?(node) == node.data
                && library.function::<Get>(c"ggml_get_name")?(node) == node.name.as_ptr().cast()
        };
        ensure!(is_alike, "its ggml_tensor has another layout");
        Ok(())
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and is not used again.
        unsafe { (self.free)(self.context) }
    }
}
