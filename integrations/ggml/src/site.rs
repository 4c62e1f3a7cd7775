//! A place in some ggml that calls us, and what becomes of each call from it.

use std::{
    ffi::CStr,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::OnceLock,
};

use crate::{
    Result,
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
        let original = unsafe { library.function(symbol) };
        // Without us, the loader would have ended the program for want of this function.
        let original = original.expect("a ggml has the functions that it calls");
        Self { caller, library, original, host: OnceLock::new(), next: OnceLock::new() }
    }

    /// The host, if it passes `check`. One thread finds that out, while the others wait.
    fn host(&self, title: &str, check: impl FnOnce(&Host) -> Result<()>) -> Option<&Host> {
        let checked = || Host::new(self.library).and_then(|host| check(&host).map(|()| host));
        let refuse = |why: &_| report::stays_out(self.library.path, title, why);
        self.host.get_or_init(|| contained(checked).inspect_err(|why| refuse(why)).ok()).as_ref()
    }
}

/// A panic must never reach ggml.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("Heedful has a bug".into()))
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
        let is_done = !proof::witness(params, node)
            && site.host(O::TITLE, |host| proof::prove::<O>(host, &*node)).is_some_and(|host| {
                !host.wants_reference(params)
                    && compute::<O>(host, Team::new(host, *params), &*node)
            });
        if !is_done {
            (site.original)(params, node, c, d, e, f);
        }
    }
}

/// Whether the node is done. Each thread finds out alone that it is small, so that costs no barrier.
fn compute<O: Operator>(host: &Host, team: Team, node: &Node) -> bool {
    let is_small = || O::is_small(node, team.threads());
    if node.ne.contains(&0) || (!report::is_test() && contained(|| Ok(is_small())).unwrap_or(true))
    {
        report::too_small();
        return false;
    }
    team.compute(|| {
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
    })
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
