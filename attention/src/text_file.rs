//! Reads text as editors, spreadsheets and shells really save it.

use std::{fs::File, io::Read, path::Path};

use crate::{Error, Result};

/// The text of a file of at most `max_bytes`, with no byte order mark and with `\n` ending lines.
///
/// It takes UTF-8, and UTF-16 with a byte order mark. Any other byte becomes U+FFFD.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let too_large =
        || Error::file(path, format!("the file is over the limit of {max_bytes} bytes"));
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > max_bytes) {
        return Err(too_large());
    }
    // A pipe has no length, so the read is bounded too.
    let mut bytes = Vec::new();
    let read = file.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes);
    if read.map_err(|error| Error::file(path, error))? as u64 > max_bytes {
        return Err(too_large());
    }

    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(index) = text.find('\0') {
        let line = text[..index].matches('\n').count() + 1;
        let cause = "a zero byte, so this is not text: unpack an archive, or export a workbook";
        return Err(Error::file(path, format!("line {line} holds {cause}")));
    }
    // Files that were joined end to end have a byte order mark in the middle too.
    let is_clean = !text.contains(['\r', '\u{feff}']);
    let clean = || text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    Ok(if is_clean { text.into_owned() } else { clean() })
}
