//! The picture of a sweep: time against the size that has the most values.

use std::collections::HashSet;

use heedful::Result;
use plotters::prelude::*;
use strum::VariantArray;

use super::{Axis, Point};
use crate::{
    picture::{self, Area, BLUE, Drawn, INK, ORANGE, font, span},
    speed::{Measurement, Timing},
};

const COLOURS: [RGBColor; 8] = [
    BLUE,
    ORANGE,
    RGBColor(0, 140, 100),
    RGBColor(150, 70, 170),
    RGBColor(205, 160, 0),
    RGBColor(60, 175, 215),
    RGBColor(225, 110, 160),
    INK,
];
/// Labels on the x axis are at least this share of its length apart.
const LABEL_GAP: f64 = 0.07;
/// A point with a greater spread is drawn hollow, and no line goes to it.
const MOST_SPREAD: f64 = 0.25;

/// A kind of layer, with every size fixed but that on the x axis.
struct Line {
    name: String,
    /// Each with its place on the x axis.
    points: Vec<(f64, Timing)>,
}

/// Draws an SVG document with a line for each kind of layer and each value of the other sizes.
///
/// Measurements are matched to points by name. Both axes are logarithmic, so a line's slope is the
/// power by which time grows.
pub fn sweep_svg(title: &str, points: &[Point], measurements: &[Measurement]) -> Result<String> {
    let values = |axis| {
        HashSet::<_>::from_iter(points.iter().filter_map(|point| point.sizes.word(axis))).len()
    };
    // Types have no order, so they take the axis only if no number is swept.
    let rank = |&axis: &Axis| (values(axis) > 1, axis != Axis::KvTypes, values(axis));
    let axis = Axis::VARIANTS.iter().copied().rev().max_by_key(rank).unwrap_or(Axis::Keys);

    let (mut labels, mut lines) = (Vec::new(), Vec::<Line>::new());
    // A linear layer has no place on an axis of the cache.
    for point in points.iter().filter(|point| point.sizes.word(axis).is_some()) {
        let Some(timed) = measurements.iter().find(|one| one.name == point.workload.name()) else {
            continue;
        };
        let name = format!("{}, {}", point.kind, point.sizes.words(Some(axis)).join(", "));
        let place = (place(point, axis, &mut labels), timed.timing);
        match lines.iter_mut().find(|line| line.name == name) {
            Some(line) => line.points.push(place),
            None => lines.push(Line { name, points: vec![place] }),
        }
    }
    lines.iter_mut().for_each(|line| line.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
    labels.sort_by(|a, b| a.0.total_cmp(&b.0));

    let longest = lines.iter().map(|line| line.name.len()).max().unwrap_or(0);
    picture::with_key(title, [lines.len() + 3, longest], |chart, key| {
        draw_chart(chart, axis, labels, &lines)?;
        draw_key(key, &lines)
    })
}

/// Where a point lies on the x axis. A new place is added to `labels`.
fn place(point: &Point, axis: Axis, labels: &mut Vec<(f64, String)>) -> f64 {
    let sizes = point.sizes;
    let number = match axis {
        Axis::Keys => Some(sizes.keys),
        Axis::NewTokens => Some(sizes.new_tokens.unwrap_or(sizes.keys)),
        Axis::BatchSize => Some(sizes.batch_size),
        Axis::HeadDim => sizes.head_dim,
        Axis::PageSize => sizes.page_size,
        Axis::Threads => sizes.threads,
        Axis::KvTypes => None,
    };
    let label = number.map(|number| number.to_string()).or(sizes.word(axis)).unwrap_or_default();
    if let Some(&(place, _)) = labels.iter().find(|(_, known)| *known == label) {
        return place;
    }
    let place = number.map_or((labels.len() as f64).exp2(), |number| (number as f64).max(0.5));
    labels.push((place, label));
    place
}

fn draw_chart(
    area: &Area<'_>,
    axis: Axis,
    mut labels: Vec<(f64, String)>,
    lines: &[Line],
) -> Drawn {
    let all = || lines.iter().flat_map(|line| &line.points);
    let (xs, ys) =
        (span(all().map(|point| point.0)), span(all().flat_map(|point| whisker(&point.1))));
    let xs = xs.start * 1.7..xs.end / 1.7;
    labels.dedup_by(|next, last| (next.0 / last.0).log(xs.end / xs.start) < LABEL_GAP);
    let label = |x: &f64| {
        let nearest = labels.iter().min_by(|a, b| (a.0 - x).abs().total_cmp(&(b.0 - x).abs()));
        nearest.map_or(String::new(), |(_, label)| label.clone())
    };

    let x_name = match axis {
        Axis::Keys => "keys in a sequence",
        Axis::NewTokens => "new tokens in a sequence",
        Axis::BatchSize => "batch size",
        Axis::HeadDim => "head size",
        Axis::PageSize => "keys in a page, or 0 for no cache",
        Axis::Threads => "threads",
        Axis::KvTypes => "type of K and V",
    };
    let x_ticks = labels.iter().map(|label| label.0).collect();
    let mut chart = picture::log_chart(area, [x_name, "ms a layer"], [xs, ys], x_ticks, &label)?;
    for (index, line) in lines.iter().enumerate() {
        let (stroke, marker) = style(index);
        let place = |&(x, timing): &(f64, Timing)| (x, timing.median_ms);
        let is_steady = |point: &(f64, Timing)| point.1.spread.is_some_and(|it| it <= MOST_SPREAD);
        // Nothing lies between two types.
        for run in line.points.split(|point| !is_steady(point)).filter(|_| axis != Axis::KvTypes) {
            chart.draw_series(LineSeries::new(run.iter().map(place), stroke))?;
        }
        let thin = stroke.stroke_width(1);
        for point @ &(x, timing) in &line.points {
            let [low, high] = whisker(&timing);
            chart.draw_series([PathElement::new([(x, low), (x, high)], thin)])?;
            let fill = if is_steady(point) { stroke.filled() } else { WHITE.filled() };
            let outline = PathElement::new([&marker[..], &marker[..1]].concat(), thin);
            chart.draw_series([EmptyElement::at(place(point))
                + Polygon::new(marker.clone(), fill)
                + outline])?;
        }
    }
    Ok(())
}

/// The 10th and the 90th percentile.
fn whisker(timing: &Timing) -> [f64; 2] {
    let width = 2.0 * timing.spread.unwrap_or(0.0) * timing.median_ms;
    [timing.low_ms, timing.median_ms.max(timing.low_ms + width)]
}

fn draw_key(area: &Area<'_>, lines: &[Line]) -> Drawn {
    for (index, line) in lines.iter().enumerate() {
        let ((stroke, marker), y) = (style(index), picture::key_row(index));
        let sample = PathElement::new([(-12, 0), (12, 0)], stroke);
        area.draw(
            &(EmptyElement::at((12, y + 5)) + sample + Polygon::new(marker, stroke.filled())),
        )?;
        area.draw_text(&picture::shortened(&line.name), &font(15), (32, y))?;
    }
    let hollow = format!("hollow: spread over {}%, or unknown", 100.0 * MOST_SPREAD);
    for (note, row) in
        ["bars: spread, 10th to 90th percentile", &hollow].iter().zip(lines.len() + 1..)
    {
        area.draw_text(note, &font(13), (0, picture::key_row(row)))?;
    }
    Ok(())
}

/// A line's stroke and the corners of its marker. No two of the first 24 have both the same.
fn style(index: usize) -> (ShapeStyle, Vec<(i32, i32)>) {
    let markers: [&[_]; 3] = [
        &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
        &[(0, -6), (5, 4), (-5, 4)],
        &[(0, -6), (6, 0), (0, 6), (-6, 0)],
    ];
    (COLOURS[index % COLOURS.len()].stroke_width(2), markers[index % markers.len()].to_vec())
}
