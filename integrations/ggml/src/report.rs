//! Telling the user, once, what is served, and why anything is not.

use std::{
    collections::BTreeMap,
    env,
    ffi::CStr,
    fmt::{Arguments, Display},
    io::{self, Write},
    sync::{
        LazyLock, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use heedful::Device;
use memchr::memmem;

use crate::{engine::Engine, loader};

/// A reason may quote a shape, and so be new at every step.
const MOST_REASONS: usize = 8;

#[derive(Default)]
struct Tally {
    served: u64,
    declined: u64,
    reasons: Vec<String>,
}

static TALLIES: Mutex<BTreeMap<&str, Tally>> = Mutex::new(BTreeMap::new());
static HAS_SPOKEN: AtomicBool = AtomicBool::new(false);

/// Tests have even the smallest nodes served, and are told at exit how many were.
pub fn is_test() -> bool {
    static IS_TEST: LazyLock<bool> =
        LazyLock::new(|| env::var_os("HEEDFUL_GGML_TEST").is_some_and(|value| value == "1"));
    *IS_TEST
}

/// One write, so that the line stays whole. Unlike `eprintln`, it bears a closed stderr.
fn say(words: Arguments<'_>) {
    HAS_SPOKEN.store(true, Relaxed);
    _ = io::stderr().write_all(format!("Heedful {words}\n").as_bytes());
}

fn tally(title: &'static str, update: impl FnOnce(&mut Tally)) {
    update(TALLIES.lock().unwrap_or_else(PoisonError::into_inner).entry(title).or_default());
}

pub fn served(title: &'static str, engine: &Engine) {
    tally(title, |tally| {
        tally.served += 1;
        if tally.served == 1 {
            let (version, cpu) = (env!("CARGO_PKG_VERSION"), engine.runtime().device().info());
            say(format_args!("{version} is computing {title} on {} ({})", cpu.name, cpu.driver));
        }
    });
}

pub fn declined(title: &'static str, why: &dyn Display) {
    tally(title, |Tally { declined, reasons, .. }| {
        *declined += 1;
        let why = why.to_string();
        if reasons.len() < MOST_REASONS && !reasons.contains(&why) {
            say(format_args!("leaves a layer's {title} to ggml: {why}"));
            reasons.push(why);
        }
    });
}

pub fn stays_out(library: &CStr, title: &str, why: &dyn Display) {
    say(format_args!("leaves {title} to the ggml in {}: {why}", library.to_string_lossy()));
}

pub fn flash_attention_is_off() {
    static IS_SAID: AtomicBool = AtomicBool::new(false);
    if !IS_SAID.load(Relaxed) && !IS_SAID.swap(true, Relaxed) {
        say(format_args!(
            "leaves attention to ggml where flash attention is off. Turn it on with \
             OLLAMA_FLASH_ATTENTION=1 in Ollama, -fa on in llama.cpp, -fa in whisper.cpp, or \
             flash_attn=True in their Python packages"
        ));
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    if !HAS_SPOKEN.load(Relaxed) {
        explain_silence();
    }
    // A forked child may have been left a lock that no thread will free.
    if let (true, Ok(tallies)) = (is_test(), TALLIES.try_lock()) {
        for (title, Tally { served, declined, .. }) in &*tallies {
            say(format_args!("served {served} nodes of {title}, and declined {declined}"));
        }
    }
}

/// A ggml that is linked statically never calls us, and can be known only by the text in it.
fn explain_silence() {
    let (mut is_shared, mut is_static) = (false, false);
    loader::for_each_file(&mut |name, constants| {
        let holds = |text: &[u8]| constants.iter().any(|part| memmem::find(part, text).is_some());
        let is_likely = ["ggml", "llama", "whisper"].iter().any(|word| name.contains(word));
        is_shared |= name.starts_with("libggml-base");
        is_static |= (is_likely || name.is_empty())
            && !name.contains("heedful")
            && holds(b"GGML_ASSERT(%s) failed")
            && holds(b"FLASH_ATTN_EXT");
    });
    if is_shared {
        say(format_args!(
            "served nothing: no attention came to it from ggml's CPU back end. It cannot reach \
             layers on a GPU, or a ggml that was linked with -Bsymbolic"
        ));
    } else if is_static {
        say(format_args!(
            "served nothing: this build of ggml is static. Use one with shared libraries, as \
             cmake -DBUILD_SHARED_LIBS=ON makes"
        ));
    }
}
