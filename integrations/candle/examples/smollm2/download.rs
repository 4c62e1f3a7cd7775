//! Fetches a model from the Hugging Face hub, once.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use ureq::{
    Agent,
    tls::{RootCerts, TlsConfig},
};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The folder that holds the model's files. `HF_ENDPOINT` names a mirror of the hub.
pub fn model(name: &str) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder =
        cache.context("there is no home folder: use --model")?.join("heedful/models").join(name);
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;

    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{hub}/{name}/resolve/main/{file}");
        eprintln!("downloading {url} to {}", folder.display());
        fetch(&url, &folder, file).with_context(|| format!("downloading {url}"))?;
    }
    Ok(folder)
}

fn fetch(url: &str, folder: &Path, file: &str) -> Result<()> {
    #[allow(deprecated, reason = "public files need no post-quantum secrecy, and ring builds fast")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crypto);
    let patience = Some(Duration::from_secs(60));
    let config = Agent::config_builder().tls_config(tls.build());
    let agent =
        config.timeout_connect(patience).timeout_recv_response(patience).build().new_agent();
    // A download that is cut short must not pass for the file next time.
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut agent.get(url).call()?.body_mut().as_reader(), &mut partial)?;
    partial.persist(folder.join(file))?;
    Ok(())
}
