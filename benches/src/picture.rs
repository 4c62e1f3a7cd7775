//! What the pictures share: a page with a key beside its chart, colours, type and log scales.

use std::ops::Range;

use heedful::{Error, Result};
use plotters::{coord::combinators::WithKeyPoints, prelude::*};

pub const INK: RGBColor = RGBColor(40, 44, 52);
const GRID: RGBColor = RGBColor(228, 230, 234);
pub const BLUE: RGBColor = RGBColor(31, 104, 186);
pub const ORANGE: RGBColor = RGBColor(200, 82, 26);

const CHART_SIZE: (u32, u32) = (710, 580);
const KEY_ROW_HEIGHT: usize = 22;
/// The width of a key's letter in pixels, in the widest of the common sans-serif fonts.
const LETTER_WIDTH: usize = 8;
const MAX_LETTERS: usize = 60;

type LogAxis = WithKeyPoints<LogCoord<f64>>;
type LogChart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<LogAxis, LogAxis>>;
pub type Drawn<T = ()> = std::result::Result<T, DrawingAreaErrorKind<std::io::Error>>;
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

/// A chart on two log scales, with a line at each of `x_ticks` and at round values of y.
pub fn log_chart<'a, 'b>(
    area: &'a Area<'b>,
    [x_name, y_name]: [&str; 2],
    [xs, ys]: [Range<f64>; 2],
    x_ticks: Vec<f64>,
    x_label: &dyn Fn(&f64) -> String,
) -> Drawn<LogChart<'a, 'b>> {
    let (x_axis, y_ticks) = (xs.log_scale().with_key_points(x_ticks), ticks(&ys));
    let mut builder = ChartBuilder::on(area);
    builder.margin(16).x_label_area_size(48).y_label_area_size(64);
    let mut chart = builder.build_cartesian_2d(x_axis, ys.log_scale().with_key_points(y_ticks))?;
    chart
        .configure_mesh()
        .x_desc(x_name)
        .y_desc(y_name)
        .x_label_formatter(x_label)
        .y_label_formatter(&number)
        .label_style(font(14))
        .axis_desc_style(font(16))
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .draw()?;
    Ok(chart)
}

/// A tick's value, without the digits that rounding added.
pub fn number(value: &f64) -> String {
    (*value as f32).to_string()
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
