//! When requests arrived. Only the gaps matter, so no time zone or epoch need be known.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveDateTime};

use super::{
    count::spelt_value,
    names::{last_part, letters},
    quoted,
};

/// The likeliest first.
#[rustfmt::skip]
const NAMES: &[&str] = &[
    "arrivaltime", "arrivedat", "arrival", "timestamp", "starttime", "starttimes", "createdat",
    "created", "createtime", "datetime", "ts", "time",
];
/// Endings of a name, with the units that make a second.
const UNITS: [(&str, f64); 6] =
    [("ms", 1e3), ("us", 1e6), ("ns", 1e9), ("s", 1.0), ("sec", 1.0), ("seconds", 1.0)];

#[rustfmt::skip]
const DATES: &[&str] = &[
    "%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%d-%m-%Y", "%d-%B-%Y", "%d %B %Y",
    "%B %d %Y",
];
const TIMES: &[&str] = &[" %H:%M:%S%.f", "T%H:%M:%S%.f", " %I:%M:%S%.f %p"];

/// The years 2000 to 2050, in the days that a spreadsheet counts.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 36_526.0..54_789.0;
/// A count of seconds since 1970 is below this, and one of milliseconds above it.
const MOST_SECONDS: f64 = 1e11;

/// One request's time, as the file has it.
pub(super) struct Cell {
    name: String,
    text: String,
    per_second: Option<f64>,
}

pub(super) fn locate(names: &[&str]) -> Option<usize> {
    let ranks = names.iter().enumerate().filter_map(|(index, name)| Some((split(name)?.0, index)));
    ranks.min().map(|(_, index)| index)
}

/// A name's place in [`NAMES`], and the unit that it states.
fn split(name: &str) -> Option<(usize, Option<f64>)> {
    let name = letters(last_part(name));
    NAMES.iter().enumerate().find_map(|(rank, stem)| match name.strip_prefix(stem)? {
        "" => Some((rank, None)),
        ending => UNITS.iter().find(|unit| unit.0 == ending).map(|unit| (rank, Some(unit.1))),
    })
}

impl Cell {
    pub fn new(names: &[String], index: usize, text: &str) -> Self {
        let has = |wanted| names.iter().any(|name| name == wanted);
        let is_mooncake = ["timestamp", "input_length", "output_length"].into_iter().all(has);
        let stated = split(&names[index]).and_then(|(_, unit)| unit);
        let per_second = stated.or(is_mooncake.then_some(1e3));
        Self { name: names[index].clone(), text: text.trim().into(), per_second }
    }
}

/// Each time, counted from the earliest, or why they cannot be known.
pub(super) fn parse(cells: &[Cell]) -> Result<Vec<Duration>, String> {
    let seconds = match cells.first().and_then(|cell| number(&cell.text)) {
        Some(_) => numbers(cells)?,
        None => dates(cells)?,
    };
    let first = seconds.iter().copied().fold(f64::INFINITY, f64::min);
    let since = |(cell, seconds): (&Cell, f64)| {
        Duration::try_from_secs_f64(seconds - first).map_err(|_| refuse(cell, "which is no time"))
    };
    cells.iter().zip(seconds).map(since).collect()
}

fn refuse(cell: &Cell, why: &str) -> String {
    format!("{} is {}, {why}", cell.name, quoted(&cell.text))
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().or_else(|| spelt_value(text)).filter(|number: &f64| number.is_finite())
}

fn numbers(cells: &[Cell]) -> Result<Vec<f64>, String> {
    let read = |cell: &Cell| number(&cell.text).ok_or_else(|| refuse(cell, "which is no number"));
    let numbers = cells.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let (first, largest) = (&cells[0], numbers.iter().copied().fold(0.0, f64::max));
    if first.per_second.is_none() {
        let are_days = numbers.iter().all(|number| SPREADSHEET_DAYS.contains(number));
        if are_days && numbers.iter().any(|number| number.fract() != 0.0) {
            return Err(refuse(first, "which could be a spreadsheet's days: call it timestamp_s"));
        }
        if letters(&first.name) == "time" && !numbers.is_sorted() {
            return Err(refuse(first, "which could be a duration: call it arrival_time"));
        }
    }
    let by_size = [1.0, 1e3, 1e6].into_iter().find(|unit| largest / unit < MOST_SECONDS);
    let per_second = first.per_second.or(by_size).unwrap_or(1e9);
    Ok(numbers.into_iter().map(|number| number / per_second).collect())
}

/// The seconds after the first cell, on which all the forms that fit every cell must agree.
fn dates(cells: &[Cell]) -> Result<Vec<f64>, String> {
    let plain = |cell: &Cell| {
        cell.text.trim_end_matches(['Z', 'U', 'T', 'C', ' ']).replace(", ", " ").replace(',', ".")
    };
    let texts = Vec::from_iter(cells.iter().map(plain));
    let forms = DATES.iter().flat_map(|date| TIMES.iter().map(move |time| format!("{date}{time}")));
    let (mut readings, mut most_read) = (Vec::<Vec<f64>>::new(), 0);
    for form in forms.chain(["%H:%M:%S%.f".into()]) {
        let times = Vec::from_iter(texts.iter().map_while(|text| date(text, &form)));
        most_read = most_read.max(times.len());
        if times.len() == cells.len() {
            readings.push(times.iter().map(|&time| (time - times[0]).as_seconds_f64()).collect());
        }
    }
    readings.dedup();
    let way_out = "write it as 2024-01-31 09:00:00.5";
    match (readings.pop(), cells.get(most_read)) {
        (Some(only), _) if readings.is_empty() => Ok(only),
        (None, Some(bad)) => {
            Err(refuse(bad, &format!("which is no time to the second: {way_out}")))
        }
        _ => Err(refuse(&cells[0], &format!("where day and month could be swapped: {way_out}"))),
    }
}

fn date(text: &str, form: &str) -> Option<NaiveDateTime> {
    let zoned = || DateTime::parse_from_str(text, &format!("{form}%#z")).ok();
    let of_day =
        || chrono::NaiveTime::parse_from_str(text, form).ok().filter(|_| !form.contains("%Y"));
    (NaiveDateTime::parse_from_str(text, form).ok())
        .or_else(|| zoned().map(|time| time.naive_utc()))
        .or_else(|| of_day().map(|time| NaiveDate::default().and_time(time)))
}
