//! What the pictures share: a page with a key beside its chart, colours, type and log scales.

use std::ops::Range;

use heedful::{Error, Result};
use plotters::prelude::*;

pub const INK: RGBColor = RGBColor(40, 44, 52);
pub const GRID: RGBColor = RGBColor(228, 230, 234);
pub const BLUE: RGBColor = RGBColor(31, 104, 186);
pub const ORANGE: RGBColor = RGBColor(200, 82, 26);

const CHART_SIZE: (u32, u32) = (710, 580);
const KEY_ROW_HEIGHT: usize = 22;
/// The width of a key's letter in pixels, in the widest of the common sans-serif fonts.
const LETTER_WIDTH: usize = 8;
const MAX_LETTERS: usize = 60;

pub type Drawn = std::result::Result<(), DrawingAreaErrorKind<std::io::Error>>;
pub type Area<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;

/// An SVG document of this size, under a title. A second line of that is set smaller.
pub fn page(
    title: &str,
    size: (u32, u32),
    draw: impl FnOnce(&Area<'_>) -> Drawn,
) -> Result<String> {
    let mut svg = String::new();
    let draw_all = |page: Area<'_>| -> Drawn {
        page.fill(&WHITE)?;
        let mut body = page.margin(12, 0, 0, 0);
        for (line, size) in title.lines().zip([20, 15]) {
            body = body.titled(line, font(size))?;
        }
        draw(&body)?;
        page.present()
    };
    draw_all(SVGBackend::with_string(&mut svg, size).into_drawing_area())
        .map_err(|error| Error::Invalid(format!("the picture cannot be drawn: {error}")))?;
    Ok(svg)
}

/// A [`page`] with a chart, and beside it a key with room for this many rows of this many letters.
pub fn with_key(
    title: &str,
    [rows, letters]: [usize; 2],
    draw: impl FnOnce(&Area<'_>, &Area<'_>) -> Drawn,
) -> Result<String> {
    let width = CHART_SIZE.0 + (50 + LETTER_WIDTH * letters.clamp(30, MAX_LETTERS + 6)) as u32;
    page(title, (width, CHART_SIZE.1.max(key_row(rows + 4) as u32)), |body| {
        let (chart, key) = body.split_horizontally(CHART_SIZE.0);
        draw(&chart, &key)
    })
}

/// The top of a row of the key.
pub fn key_row(row: usize) -> i32 {
    (20 + row * KEY_ROW_HEIGHT) as i32
}

/// As much of `text` as a key has room for.
pub fn shortened(text: &str) -> String {
    format!("{text:.MAX_LETTERS$}")
}

pub fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

/// A range that leaves room around `values` on a log scale.
pub fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let [low, high] = [f64::min, f64::max].map(|pick| values.clone().reduce(pick).unwrap_or(1.0));
    low / 2.0..high * 2.0
}

/// The numbers in `range` that start with 1, 2 or 5.
pub fn ticks(range: &Range<f64>) -> Vec<f64> {
    let decades = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
    let round = decades.flat_map(|decade| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(decade)));
    round.filter(|tick| range.contains(tick)).collect()
}
