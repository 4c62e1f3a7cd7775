//! The roofline picture: each workload's speed against its operations a byte, under the ceilings.

use heedful::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{Ceilings, Measurement};
use crate::picture::{self, Area, BLUE, Drawn, ORANGE, font, span, ticks};

/// The size of a point's number in pixels, with a margin.
const LABEL_SIZE: (i32, i32) = (18, 15);
/// How far numbers stand from their points, in pixels. Beyond the first, a line joins the two.
const LABEL_DISTANCES: [f64; 6] = [14.0, 30.0, 46.0, 62.0, 78.0, 94.0];

type Pixel = (i32, i32);

/// Draws the measurements as an SVG document, with a roof if the ceilings are known.
///
/// Points are numbered and named in a key, since similar workloads land too close for labels.
pub fn roofline_svg(
    title: &str,
    measurements: &[Measurement],
    ceilings: Option<&Ceilings>,
) -> Result<String> {
    let longest = measurements.iter().map(|one| one.name.chars().count()).max().unwrap_or(0);
    picture::with_key(title, [measurements.len(), longest + 6], |chart, key| {
        draw_chart(chart, measurements, ceilings)?;
        draw_key(key, measurements, ceilings)
    })
}

fn draw_chart(area: &Area<'_>, measurements: &[Measurement], ceilings: Option<&Ceilings>) -> Drawn {
    // A workload with no visible key has no place on a log scale.
    let points: Vec<_> = (1..)
        .zip(measurements)
        .filter(|(_, one)| one.operations > 0)
        .map(|(number, one)| (number, (one.operations as f64 / one.bytes as f64, one.gflops())))
        .collect();
    // Narrow products, as on AMX, have a higher roof than f32's.
    let own = measurements.iter().filter_map(|one| Some(one.own_ceilings(ceilings?)));
    let mut roofs = Vec::from_iter(own.chain(ceilings.copied()));
    roofs.sort_by(|a, b| a.gflops.total_cmp(&b.gflops));
    roofs.dedup();
    let ridge = |roof: &Ceilings| (roof.gflops / roof.gbytes_per_s, roof.gflops);
    let all = || points.iter().map(|&(_, point)| point).chain(roofs.iter().map(ridge));
    let (xs, ys) = (span(all().map(|point| point.0)), span(all().map(|point| point.1)));

    let (names, ranges) = (["operations a byte", "GFLOP/s"], [xs.clone(), ys.clone()]);
    let mut chart = picture::log_chart(area, names, ranges, ticks(&xs), &picture::number)?;

    let mut taken: Vec<_> = points.iter().map(|(_, point)| chart.backend_coord(point)).collect();
    for roof in &roofs {
        let start = xs.start.max(ys.start / roof.gbytes_per_s);
        let line = [(start, start * roof.gbytes_per_s), ridge(roof), (xs.end, roof.gflops)];
        chart.draw_series(LineSeries::new(line, ORANGE.stroke_width(2)))?;
        for ends in line.map(|corner| chart.backend_coord(&corner)).windows(2) {
            taken.extend(pixels_between(ends[0], ends[1]));
        }
    }
    let centred = font(14).color(&BLUE).pos(Pos::new(HPos::Center, VPos::Center));
    let mut numbers = Vec::new();
    for &(number, point) in &points {
        let (x, y) = chart.backend_coord(&point);
        let (offset, line_end) = free_offset((x, y), &taken, &numbers);
        numbers.push((x + offset.0, y + offset.1));
        taken.extend(pixels_between((x, y), (x + offset.0, y + offset.1)));
        let line = PathElement::new([(0, 0), line_end], BLUE.mix(0.5));
        let label = Text::new(usize::to_string(&number), offset, centred.clone());
        chart.draw_series([EmptyElement::at(point) + line + label])?;
    }
    for &(_, point) in &points {
        let dots = [Circle::new(point, 5, WHITE.filled()), Circle::new(point, 4, BLUE.filled())];
        chart.draw_series(dots)?;
    }
    Ok(())
}

/// The nearest place around a point where its number covers nothing that is `taken`, and the end of
/// a line to it that crosses none of the other `numbers`.
fn free_offset((x, y): Pixel, taken: &[Pixel], numbers: &[Pixel]) -> (Pixel, Pixel) {
    let around = |distance: f64| {
        [9, 3, 0, 6, 10, 4, 8, 2, 11, 5, 7, 1].map(|twelfth| {
            let (sin, cos) = (f64::from(twelfth) * std::f64::consts::TAU / 12.0).sin_cos();
            let at = |distance: f64| ((1.2 * cos * distance) as i32, (sin * distance) as i32);
            (at(distance), at(distance - 9.0))
        })
    };
    let is_free = |&((dx, dy), _): &(Pixel, Pixel)| {
        let place = (x + dx, y + dy);
        let are_apart = |a: Pixel, b: Pixel, share: i32| {
            share * (a.0 - b.0).abs() >= LABEL_SIZE.0 || share * (a.1 - b.1).abs() >= LABEL_SIZE.1
        };
        let misses =
            |&number: &Pixel| pixels_between((x, y), place).all(|on| are_apart(on, number, 2));
        taken.iter().all(|&other| other == (x, y) || are_apart(other, place, 1))
            && numbers.iter().all(misses)
    };
    let first = around(LABEL_DISTANCES[0])[0];
    LABEL_DISTANCES.into_iter().flat_map(around).find(is_free).unwrap_or(first)
}

fn pixels_between(a: Pixel, b: Pixel) -> impl Iterator<Item = Pixel> {
    let steps = (b.0 - a.0).abs().max((b.1 - a.1).abs()) / 8 + 1;
    (0..=steps).map(move |i| (a.0 + (b.0 - a.0) * i / steps, a.1 + (b.1 - a.1) * i / steps))
}

fn draw_key(area: &Area<'_>, measurements: &[Measurement], ceilings: Option<&Ceilings>) -> Drawn {
    let right_aligned = font(15).pos(Pos::new(HPos::Right, VPos::Top));
    let right = area.dim_in_pixel().0 as i32 - 16;
    let heading = ceilings.map_or("ceilings unknown".into(), |roof| {
        format!("roof: {:.0} GB/s, {:.0} GFLOP/s", roof.gbytes_per_s, roof.gflops)
    });
    area.draw_text(&heading, &font(15).color(&ORANGE), (0, picture::key_row(0) - 6))?;
    if ceilings.is_some() {
        area.draw_text("share", &right_aligned, (right, picture::key_row(0) - 6))?;
    }
    for (number, one) in (1..).zip(measurements) {
        let y = picture::key_row(number);
        area.draw_text(&number.to_string(), &right_aligned.color(&BLUE), (22, y))?;
        area.draw_text(&picture::shortened(&one.name), &font(15), (30, y))?;
        if let Some(ceilings) = ceilings {
            let share = format!("{:.0}%", 100.0 * one.fraction_of_limit(ceilings));
            area.draw_text(&share, &right_aligned, (right, y))?;
        }
    }
    Ok(())
}
