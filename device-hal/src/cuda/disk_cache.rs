//! Compiled programs on disk, one to a file, which processes share without locks.
//!
//! An entry is [`MAGIC`], a checksum of its key and image, and the image. It appears by a rename,
//! so a reader sees all of it or none; one that is damaged later is a miss, and is replaced.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};

/// Opens each entry, and holds the format's version.
const MAGIC: &[u8; 16] = b"heedful cuda v1\n";
const ENTRY_SUFFIX: &str = ".program";
const UNFINISHED_SUFFIX: &str = ".program-part";
/// An unfinished entry of this age belongs to a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(super) type Key = [u8; 32];

/// Names the image that `parts` decide.
pub(super) fn key<'a>(parts: impl IntoIterator<Item = &'a str>) -> Key {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

fn checksum(key: &Key, image: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(image).finalize().into()
}

pub(super) fn default_dir() -> Option<PathBuf> {
    let dir = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || {
        let in_home = || Some(dir("HOME")?.join(".cache"));
        dir("XDG_CACHE_HOME").or_else(|| dir("LOCALAPPDATA")).or_else(in_home)
    };
    Some(dir("HEEDFUL_CACHE_DIR").or_else(|| Some(users()?.join("heedful")))?.join("cuda"))
}

pub(super) struct DiskCache {
    dir: PathBuf,
    max_bytes: u64,
}

impl DiskCache {
    pub fn new(dir: PathBuf, max_bytes: u64) -> Self {
        Self { dir, max_bytes }
    }

    fn path(&self, key: &Key) -> PathBuf {
        let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        self.dir.join(name + ENTRY_SUFFIX)
    }

    pub fn load(&self, key: &Key) -> Option<Vec<u8>> {
        let (path, mut entry) = (self.path(key), Vec::new());
        File::open(&path).ok()?.take(self.max_bytes).read_to_end(&mut entry).ok()?;
        let (stored, image) = entry.strip_prefix(MAGIC)?.split_first_chunk()?;
        if *stored != checksum(key, image) {
            return None;
        }
        // This only orders evictions, so a read-only cache may refuse it.
        let touch = |file: File| file.set_modified(SystemTime::now());
        File::options().write(true).open(&path).and_then(touch).ok();
        Some(image.to_vec())
    }

    pub fn store(&self, key: &Key, image: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let mut builder = tempfile::Builder::new();
        // A temporary file is private by default; an entry follows the umask like any other file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut file = builder.suffix(UNFINISHED_SUFFIX).tempfile_in(&self.dir)?;
        file.write_all(&[MAGIC, &checksum(key, image)[..], image].concat())?;
        file.persist(self.path(key))?;
        self.evict()
    }

    /// Keeps the most recently used entries that fit. Files that are not ours are left alone.
    fn evict(&self) -> io::Result<()> {
        let mut entries = Vec::new();
        // Another process may remove any file at any time, so no step on one is an error.
        for file in fs::read_dir(&self.dir)?.flatten() {
            let Ok(metadata) = file.metadata() else { continue };
            let (name, used) = (file.file_name(), metadata.modified()?);
            let ends_with = |suffix: &str| name.as_encoded_bytes().ends_with(suffix.as_bytes());
            if ends_with(ENTRY_SUFFIX) {
                entries.push((used, metadata.len(), file.path()));
            } else if ends_with(UNFINISHED_SUFFIX)
                && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                fs::remove_file(file.path()).ok();
            }
        }
        entries.sort_unstable();
        let mut total = 0;
        for (_, bytes, path) in entries.iter().rev() {
            total += bytes;
            if total > self.max_bytes {
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(max_bytes: u64) -> (tempfile::TempDir, DiskCache) {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path().join("made/on/demand"), max_bytes);
        (dir, cache)
    }

    fn age(path: PathBuf, seconds: u64) {
        let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
    }

    #[test]
    fn where_one_part_of_a_key_ends_matters() {
        assert_ne!(key(["ab", "c"]), key(["a", "bc"]));
    }

    #[test]
    fn an_entry_that_is_cut_altered_or_misplaced_is_a_miss() {
        let ((_dir, cache), [a, b]) = (cache(1000), [key(["a"]), key(["b"])]);
        cache.store(&a, b"image").unwrap();
        assert_eq!(cache.load(&a).unwrap(), b"image");
        let whole = fs::read(cache.path(&a)).unwrap();
        fs::write(cache.path(&b), &whole).unwrap();
        assert_eq!(cache.load(&b), None);
        for at in 0..whole.len() {
            let mut altered = whole.clone();
            altered[at] ^= 1;
            for damaged in [&altered[..], &whole[..at]] {
                fs::write(cache.path(&a), damaged).unwrap();
                assert_eq!(cache.load(&a), None);
            }
        }
    }

    #[test]
    fn the_cap_evicts_the_least_recently_used_and_nothing_foreign() {
        let ((_dir, cache), [a, b, c]) = (cache(2500), ["a", "b", "c"].map(|part| key([part])));
        for (key, seconds) in [(&a, 20), (&b, 10)] {
            cache.store(key, &[0; 1000]).unwrap();
            age(cache.path(key), seconds);
        }
        let others = ["notes.txt", "dead.program-part", "live.program-part"];
        for (name, seconds) in others.into_iter().zip([9999, 9999, 1]) {
            age(cache.dir.join(name), seconds);
        }
        cache.load(&a).unwrap();
        cache.store(&c, &[0; 1000]).unwrap();
        assert_eq!([a, b, c].map(|key| cache.load(&key).is_some()), [true, false, true]);
        assert_eq!(others.map(|name| cache.dir.join(name).exists()), [true, false, true]);
    }

    #[test]
    fn readers_never_see_half_of_a_racing_write() {
        let ((_dir, cache), key) = (cache(1 << 20), key(["shared"]));
        cache.store(&key, &[0; 4096]).unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..25 {
                        cache.store(&key, &[writer; 4096]).unwrap();
                        assert_eq!(cache.load(&key).unwrap().len(), 4096);
                    }
                });
            }
        });
    }
}
