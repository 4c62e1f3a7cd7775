//! A place in some ggml that calls us, and what becomes of each call from it.

use std::{
    ffi::{CStr, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use heedful::{Error, Result};

use crate::{
    engine::Engine,
    host::{Host, Params},
    loader::Library,
    operators::Operator,
    proof, report,
    team::Team,
    tensor::Node,
};

/// Until August 2025 attention took six arguments, so that many registers are passed on.
type Forward = unsafe extern "C" fn(*const Params, *const Node, usize, usize, usize, usize);

struct Site {
    caller: usize,
    library: Library,
    original: Forward,
    /// `None` if this ggml has failed a check.
    host: OnceLock<Option<Host>>,
    /// The threads whose node brought about the proof, until it is done. That node is tried however
    /// small it is, so that the user hears at once whether Heedful serves this model.
    first: AtomicPtr<c_void>,
    /// Sites are few and never removed, so they form a list that threads read with no lock.
    next: OnceLock<Box<Site>>,
}

impl Site {
    fn at(caller: usize, symbol: &CStr) -> &'static Self {
        static FIRST: OnceLock<Box<Site>> = OnceLock::new();
        let mut place = &FIRST;
        loop {
            let site = place.get_or_init(|| Box::new(Self::new(caller, symbol)));
            if site.caller == caller {
                return site;
            }
            place = &site.next;
        }
    }

    fn new(caller: usize, symbol: &CStr) -> Self {
        let library = Library::at(caller);
        // SAFETY: it is only ever called with the registers that its own ggml passed.
        let original =
            unsafe { library.function(symbol).or_else(|_| Library::REST.function(symbol)) };
        // Without us, the loader would have ended the program for want of this function.
        let original = original.expect("a ggml has the functions that it calls");
        let (host, first, next) = Default::default();
        Self { caller, library, original, host, first, next }
    }

    /// The host, if it passes `check`. One thread finds that out, while the others wait.
    fn host(&self, title: &str, check: impl FnOnce(&Host) -> Result<()>) -> Option<&Host> {
        let checked = || Host::new(self.library).and_then(|host| check(&host).map(|()| host));
        self.host
            .get_or_init(|| {
                contained(checked)
                    .inspect_err(|why| report::stays_out(self.library.path, title, why))
                    .ok()
            })
            .as_ref()
    }

    /// Whether the node is done. Each thread finds out alone that it is small, at no barrier.
    fn compute<O: Operator>(&self, host: &Host, team: Team, node: &Node) -> bool {
        let is_first = self.first.load(Relaxed) == team.pool();
        let is_small = || contained(|| Ok(O::is_small(node, team.threads()))).unwrap_or(true);
        if node.ne.contains(&0) || (!is_first && !report::is_test() && is_small()) {
            return false;
        }
        let is_done = team.compute(|| {
            let served = contained(|| {
                let engine = Engine::of(team.threads())?;
                // SAFETY: the result is this node's to write, and only the leader is here.
                O::run(host, engine, node, unsafe { node.output() }?).map(|()| engine)
            });
            match &served {
                Ok(engine) => report::served(O::TITLE, engine),
                Err(why) => report::declined(O::TITLE, why),
            }
            served.is_ok()
        });
        if is_first {
            // The whole team has read it, since they have just met at a barrier.
            self.first.store(ptr::null_mut(), Relaxed);
        }
        is_done
    }
}

/// A panic must never reach ggml.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Invalid("Heedful has a bug".into())))
}

/// Computes a node of `O`, or has ggml do so.
///
/// # Safety
///
/// The code at `caller` passed these arguments, and meant them for ggml's own function.
pub unsafe extern "C" fn serve<O: Operator>(
    params: *const Params,
    node: *const Node,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    caller: usize,
) {
    let site = Site::at(caller, O::SYMBOL);
    // SAFETY: the arguments are ggml's. They are taken for a node and its parameters only by the
    // proof, which is careful, and once that has passed.
    unsafe {
        let prove = |host: &Host| {
            proof::prove::<O>(host, &*node).map(|()| site.first.store((*params).pool, Relaxed))
        };
        let is_done = !proof::witness(params, node)
            && site.host(O::TITLE, prove).is_some_and(|host| {
                !host.wants_reference(params)
                    && site.compute::<O>(host, Team::new(host, *params), &*node)
            });
        if !is_done {
            (site.original)(params, node, c, d, e, f);
        }
    }
}

/// Passes every softmax on. One over several heads shows that flash attention is off.
///
/// # Safety
///
/// As for [`serve`].
pub unsafe extern "C" fn watch_softmax(
    params: *const Params,
    node: *const Node,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    caller: usize,
) {
    let site = Site::at(caller, c"ggml_compute_forward_soft_max");
    // SAFETY: the arguments are ggml's. The second has always been a tensor of the scores' shape,
    // and is read only if the host's layout is ours.
    unsafe {
        if site.host("attention", |_| Ok(())).is_some() && (*node).ne[2] > 1 {
            report::flash_attention_is_off();
        }
        (site.original)(params, node, c, d, e, f);
    }
}
