//! Draws a histogram of lengths against the ladder that they are rounded up to.

use heedful::{Result, bucket::Ladder};
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::picture::{self, Area, BLUE, Drawn, ORANGE, font};

pub const SIZE: (u32, u32) = (900, 540);
const BINS: usize = 200;
/// The rungs' values stand above the chart, in rows, so that close ones do not collide.
const LABEL_ROWS: usize = 16;
const LABEL_HEIGHT: i32 = 15;
const DIGIT_WIDTH: usize = 8;

/// An SVG document with a bar for each range of `lengths`, and a line at each ladder value.
pub fn ladder_svg(ladder: &Ladder, lengths: &[usize]) -> Result<String> {
    let padding = ladder.padding(lengths.iter().copied())?;
    let (buckets, prompts) = (ladder.values().len(), lengths.len());
    let title = match prompts {
        0 => format!("{buckets} buckets"),
        _ => format!("{buckets} buckets pad {prompts} prompts by {:.1}%", 100.0 * padding),
    };
    let names = ["prompt length in tokens", "prompts"];
    picture::page(&title, SIZE, |area| draw(area, names, ladder.values(), lengths))
}

/// The last of the `rungs` covers the lengths.
pub fn draw(
    area: &Area<'_>,
    [x_name, y_name]: [&str; 2],
    rungs: &[usize],
    lengths: &[usize],
) -> Drawn {
    // A bin ends on its last length, as a bucket does. One more is left empty, as a margin.
    let bin_width = rungs.last().map_or(1, |top| top.div_ceil(BINS - 1).next_power_of_two());
    let bins = rungs.last().map_or(1, |top| top.div_ceil(bin_width) + 1);
    let mut counts = vec![0; bins];
    lengths.iter().for_each(|length| counts[length.saturating_sub(1) / bin_width] += 1);
    let height = counts.iter().max().map_or(1, |most| most + most / 20 + 1);

    let (left, y_axis, right) = (20, 60, 56);
    let width = area.dim_in_pixel().0 as usize - (left + y_axis + right) as usize;
    let labels = label_rows(rungs, |rung| rung * width / (bins * bin_width));
    let rows = labels.iter().map(|&(_, row)| row + 1).max().unwrap_or(0);

    let mut chart = ChartBuilder::on(area)
        .margin(left)
        .margin_right(right)
        .margin_top(rows as i32 * LABEL_HEIGHT + 16)
        .x_label_area_size(45)
        .y_label_area_size(y_axis)
        .build_cartesian_2d(0..bins * bin_width, 0usize..height)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh().label_style(font(15));
    mesh.x_desc(format!("{x_name}, with a line at each bucket")).y_desc(y_name).draw()?;

    let bar = |(bin, count): (usize, usize)| {
        Rectangle::new([(bin * bin_width, 0), ((bin + 1) * bin_width, count)], BLUE.filled())
    };
    chart.draw_series(counts.into_iter().enumerate().filter(|&(_, count)| count > 0).map(bar))?;
    chart.draw_series(rungs.iter().map(|&x| PathElement::new([(x, 0), (x, height)], ORANGE)))?;

    let style = font(14).color(&ORANGE).pos(Pos::new(HPos::Left, VPos::Bottom));
    for (rung, row) in labels {
        let bottom = -(row as i32) * LABEL_HEIGHT;
        let stem = PathElement::new([(0, 0), (0, bottom - LABEL_HEIGHT + 2)], ORANGE);
        let label = Text::new(rung.to_string(), (3, bottom - 2), style.clone());
        chart.draw_series([EmptyElement::at((rung, height)) + stem + label])?;
    }
    Ok(())
}

/// Each rung with the row of its label. A rung that finds no row goes without.
///
/// A label hangs to the right of its line, so it needs a row above any label that it would reach.
fn label_rows(rungs: &[usize], pixel: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
    let mut leftmost = [usize::MAX; LABEL_ROWS];
    let place = |&rung: &usize| {
        let end = pixel(rung) + DIGIT_WIDTH * rung.to_string().len() + 6;
        let row = leftmost.iter().rposition(|&start| start < end).map_or(0, |row| row + 1);
        *leftmost.get_mut(row)? = pixel(rung);
        Some((rung, row))
    };
    rungs.iter().rev().filter_map(place).collect()
}
