//! The picture of a sweep: time against the size that has the most values.

use heedful::Result;
use itertools::Itertools;
use plotters::prelude::*;

use super::{Point, Size, batch};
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
/// The one axis whose values have no order.
const TYPES: &str = "type of K and V";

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
    let all = points.iter().flat_map(|point| &point.sizes).unique().map(|&size| locate(size).0);
    let values = all.clone().counts();
    // Types take the axis only if no number is swept. Of axes that tie, the later is taken.
    let rank = |&axis: &&str| (values[axis] > 1, axis != TYPES, values[axis]);
    let axis = all.unique().max_by_key(rank).unwrap_or_default();

    let (mut labels, mut lines) = (Vec::new(), Vec::<Line>::new());
    for point in points {
        // A linear layer has no place on an axis of the cache.
        let along = point.sizes.iter().find(|&&size| locate(size).0 == axis);
        let timed = measurements.iter().find(|one| one.name == point.workload.name);
        let Some((size, timed)) = along.zip(timed) else { continue };
        let others = point.sizes.iter().filter(|&other| other != size).join(", ");
        let name = format!("{}, {others}", point.kind);
        let place = (place(point, *size, &mut labels), timed.timing);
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

/// The name of a size's axis, and the number that it has there by itself.
fn locate(size: Size) -> (&'static str, Option<usize>) {
    let (tokens, pages) = ("new tokens in a sequence", "keys in a page, or 0 for no cache");
    match size {
        Size::Keys(keys) => ("keys in a sequence", Some(keys)),
        Size::NewTokens(count) => (tokens, Some(count)),
        Size::AllNew => (tokens, None),
        Size::BatchSize(seqs) => ("batch size", Some(seqs)),
        Size::HeadDim(dim) => ("head size", Some(dim)),
        Size::PageSize(keys) => (pages, Some(keys)),
        Size::NoCache => (pages, Some(0)),
        Size::Threads(count) => ("threads", Some(count)),
        Size::KvTypes(_) => (TYPES, None),
    }
}

/// Where a point lies on the axis of one of its sizes. A new place is added to `labels`.
fn place(point: &Point, size: Size, labels: &mut Vec<(f64, String)>) -> f64 {
    let (_, [tokens, _]) = batch(&point.sizes);
    let number = if size == Size::AllNew { Some(tokens) } else { locate(size).1 };
    let label = number.map_or(size.to_string(), |number| number.to_string());
    if let Some(&(place, _)) = labels.iter().find(|(_, known)| *known == label) {
        return place;
    }
    let place = number.map_or((labels.len() as f64).exp2(), |number| (number as f64).max(0.5));
    labels.push((place, label));
    place
}

fn draw_chart(
    area: &Area<'_>,
    axis: &str,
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

    let x_ticks = labels.iter().map(|label| label.0).collect();
    let mut chart = picture::log_chart(area, [axis, "ms a layer"], [xs, ys], x_ticks, &label)?;
    for (index, line) in lines.iter().enumerate() {
        let (stroke, marker) = style(index);
        let place = |&(x, timing): &(f64, Timing)| (x, timing.median_ms);
        let is_steady = |point: &(f64, Timing)| point.1.spread.is_some_and(|it| it <= MOST_SPREAD);
        // Nothing lies between two types.
        for run in line.points.split(|point| !is_steady(point)).filter(|_| axis != TYPES) {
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
