//! Token counts as spreadsheets spell them.

use heedful::limits::MAX_KEYS;

use super::quoted;

/// Marks that group thousands in some locale and are a decimal point in none.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_'];

/// The count in the cell called `name`: `4808`, `4808.0`, `4808,00`, `4 808` or `4.808E+03`.
///
/// `4.808` and `4,808` mean one thing in London and another in Berlin. They are refused, except
/// that a comma which also separates the file's cells cannot be its decimal point.
pub(super) fn parse(name: &str, cell: &str, comma_groups: bool) -> Result<usize, String> {
    let refuse = |why: &str| format!("{name} is {}, {why}", quoted(cell));
    let text = cell.trim();
    let value = match text.parse::<u32>() {
        Ok(plain) => Some(f64::from(plain)),
        Err(_) if is_ambiguous(text, comma_groups) => {
            return Err(refuse("which could be thousands or a decimal: write plain digits"));
        }
        Err(_) => spelt_value(text),
    };
    let whole = value.filter(|v| v.fract() == 0.0 && (0.0..=MAX_KEYS as f64).contains(v));
    let rule = || refuse(&format!("but must be a whole number from 0 to {MAX_KEYS}"));
    whole.map(|value| value as usize).ok_or_else(rule)
}

fn is_ambiguous(text: &str, comma_groups: bool) -> bool {
    let has_two_groups = |mark| text.matches(mark).count() == 1 && is_grouped(text, mark);
    has_two_groups('.') || (has_two_groups(',') && !comma_groups)
}

/// Whether `text` is digits in groups of three, with `mark` between them.
fn is_grouped(text: &str, mark: char) -> bool {
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let Some((first, rest)) = text.split_once(mark) else { return false };
    (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && is_digits(first)
        && rest.split(mark).all(|group| group.len() == 3 && is_digits(group))
}

/// The number that `text` spells, of any size.
pub(super) fn spelt_value(text: &str) -> Option<f64> {
    let ungrouped = |text: &str| {
        let mut marks = GROUP_MARKS.into_iter().chain([',', '.']);
        marks.find(|&mark| is_grouped(text, mark)).map(|mark| text.replace(mark, ""))
    };
    let plain = ungrouped(text).unwrap_or_else(|| match text.rsplit_once([',', '.']) {
        Some((whole, fraction)) => {
            format!("{}.{fraction}", ungrouped(whole).as_deref().unwrap_or(whole))
        }
        None => text.to_owned(),
    });
    plain.parse().ok()
}
