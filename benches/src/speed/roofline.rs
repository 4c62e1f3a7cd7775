//! The roofline picture: each workload's speed against its operations a byte, under the ceilings.

use std::ops::Range;

use heedful::{Error, Result};
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{Ceilings, Measurement};

const SIZE: (u32, u32) = (960, 580);
const KEY_WIDTH: u32 = 250;
const KEY_ROW_HEIGHT: u32 = 22;
const INK: RGBColor = RGBColor(40, 44, 52);
const GRID: RGBColor = RGBColor(228, 230, 234);
const POINT: RGBColor = RGBColor(31, 104, 186);
const ROOF: RGBColor = RGBColor(200, 82, 26);

type Drawn = std::result::Result<(), DrawingAreaErrorKind<std::io::Error>>;
type Area<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;

/// Draws the measurements as an SVG document, with a roof if the ceilings are known.
///
/// Points are numbered and named in a key, since similar workloads land too close for labels.
pub fn roofline_svg(
    title: &str,
    measurements: &[Measurement],
    ceilings: Option<&Ceilings>,
) -> Result<String> {
    let height = SIZE.1.max(KEY_ROW_HEIGHT * (measurements.len() as u32 + 5));
    let mut svg = String::new();
    let draw = |page: Area<'_>| -> Drawn {
        page.fill(&WHITE)?;
        let body = page.margin(12, 0, 0, 0).titled(title, font(20))?;
        let (chart, key) = body.split_horizontally(SIZE.0 - KEY_WIDTH);
        draw_chart(&chart, measurements, ceilings)?;
        draw_key(&key, measurements, ceilings)?;
        page.present()
    };
    draw(SVGBackend::with_string(&mut svg, (SIZE.0, height)).into_drawing_area())
        .map_err(|error| Error::Invalid(format!("the roofline cannot be drawn: {error}")))?;
    Ok(svg)
}

fn draw_chart(area: &Area<'_>, measurements: &[Measurement], ceilings: Option<&Ceilings>) -> Drawn {
    // A workload with no visible key has no place on a log scale.
    let points: Vec<_> = (1..)
        .zip(measurements)
        .filter(|(_, one)| one.operations > 0)
        .map(|(number, one)| (number, (one.operations as f64 / one.bytes as f64, one.gflops())))
        .collect();
    let ridge = ceilings.map(|roof| (roof.gflops / roof.gbytes_per_s, roof.gflops));
    let all = || points.iter().map(|&(_, point)| point).chain(ridge);
    let (xs, ys) = (span(all().map(|point| point.0)), span(all().map(|point| point.1)));

    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(
        xs.clone().log_scale().with_key_points(ticks(&xs)),
        ys.clone().log_scale().with_key_points(ticks(&ys)),
    )?;
    chart
        .configure_mesh()
        .x_desc("operations a byte")
        .y_desc("GFLOP/s")
        .x_label_formatter(&|value| format!("{}", *value as f32))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .label_style(font(14))
        .axis_desc_style(font(16))
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .draw()?;

    if let (Some(roof), Some(ridge)) = (ceilings, ridge) {
        let start = xs.start.max(ys.start / roof.gbytes_per_s);
        let line = [(start, start * roof.gbytes_per_s), ridge, (xs.end, roof.gflops)];
        chart.draw_series(LineSeries::new(line, ROOF.stroke_width(2)))?;
        let label = format!("ceilings: {:.0} GB/s, {:.0} GFLOP/s", roof.gbytes_per_s, roof.gflops);
        let style = font(15).color(&ROOF).pos(Pos::new(HPos::Right, VPos::Bottom));
        let corner = EmptyElement::at((xs.end, roof.gflops));
        chart.draw_series([corner + Text::new(label, (-4, -14), style)])?;
    }
    let centred = font(14).color(&POINT).pos(Pos::new(HPos::Center, VPos::Center));
    let mut taken: Vec<_> = points.iter().map(|(_, point)| chart.backend_coord(point)).collect();
    for &(number, point) in &points {
        let (x, y) = chart.backend_coord(&point);
        let offset = free_offset((x, y), &taken);
        taken.push((x + offset.0, y + offset.1));
        let dot = EmptyElement::at(point)
            + Circle::new((0, 0), 5, WHITE.filled())
            + Circle::new((0, 0), 4, POINT.filled());
        chart.draw_series([dot + Text::new(usize::to_string(&number), offset, centred.clone())])?;
    }
    Ok(())
}

/// Where beside a point, in pixels, its number covers no other point or number.
fn free_offset((x, y): (i32, i32), taken: &[(i32, i32)]) -> (i32, i32) {
    const OFFSETS: [(i32, i32); 6] = [(0, -14), (0, 15), (16, 0), (-16, 0), (17, -14), (-17, 15)];
    let is_free = |&(dx, dy): &(i32, i32)| {
        taken.iter().all(|other| (other.0 - x - dx).abs() >= 16 || (other.1 - y - dy).abs() >= 13)
    };
    OFFSETS.into_iter().find(is_free).unwrap_or(OFFSETS[0])
}

fn draw_key(area: &Area<'_>, measurements: &[Measurement], ceilings: Option<&Ceilings>) -> Drawn {
    let right_aligned = font(15).pos(Pos::new(HPos::Right, VPos::Top));
    let right = KEY_WIDTH as i32 - 16;
    let heading = if ceilings.is_some() { "share of the roof" } else { "ceilings unknown" };
    area.draw_text(heading, &right_aligned, (right, 16))?;
    for (number, one) in (1..).zip(measurements) {
        let y = 20 + number * KEY_ROW_HEIGHT as i32;
        area.draw_text(&number.to_string(), &right_aligned.color(&POINT), (18, y))?;
        area.draw_text(&format!("{:.24}", one.name), &font(15), (26, y))?;
        if let Some(ceilings) = ceilings {
            let share = format!("{:.0}%", 100.0 * one.fraction_of_limit(ceilings));
            area.draw_text(&share, &right_aligned, (right, y))?;
        }
    }
    Ok(())
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

/// A range that leaves room around `values` on a log scale.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let [low, high] = [f64::min, f64::max].map(|pick| values.clone().reduce(pick).unwrap_or(1.0));
    low / 2.0..high * 2.0
}

/// The numbers in `range` that start with 1, 2 or 5.
fn ticks(range: &Range<f64>) -> Vec<f64> {
    let decades = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
    let round = decades.flat_map(|decade| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(decade)));
    round.filter(|tick| range.contains(tick)).collect()
}
