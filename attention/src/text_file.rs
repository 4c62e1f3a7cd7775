//! Reads text as editors, spreadsheets and shells really save it.

use std::{fs::File, io::Read, path::Path};

use crate::{Error, Result};

/// The text of a file of at most `max_bytes`, with no byte order mark and with `\n` ending lines.
///
/// It takes UTF-8, UTF-16 with a byte order mark, and failing those Latin-1.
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

    let text = decode(bytes);
    if let Some(index) = text.find('\0') {
        let line = text[..index].matches('\n').count() + 1;
        let cause = "a zero byte, so this is not text: unpack an archive, or export a workbook";
        return Err(Error::file(path, format!("line {line} holds {cause}")));
    }
    // Files that were joined end to end have a byte order mark in the middle too.
    let is_clean = !text.contains(['\r', '\u{feff}']);
    let clean = || text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    Ok(if is_clean { text } else { clean() })
}

fn decode(bytes: Vec<u8>) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit));
        units.map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    };
    match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect()),
    }
}
