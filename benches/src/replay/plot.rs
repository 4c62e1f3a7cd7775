//! Draws a histogram of lengths against the ladder that they are rounded up to.

use std::path::Path;

use heedful::{Error, Result, bucket::Ladder, write_atomically};
use plotters::prelude::*;

const BINS: usize = 200;
const BARS: RGBColor = RGBColor(70, 120, 180);
const RUNGS: RGBColor = RGBColor(210, 90, 40);

/// Writes an SVG file with a bar for each range of `lengths`, and a line at each ladder value.
pub fn plot_ladder(path: &Path, ladder: &Ladder, lengths: &[usize]) -> Result<()> {
    let padding = ladder.padding(lengths.iter().copied())?;
    let (buckets, prompts) = (ladder.values().len(), lengths.len());
    let title = match prompts {
        0 => format!("{buckets} buckets"),
        _ => format!("{buckets} buckets pad {prompts} prompts by {:.1}%", 100.0 * padding),
    };
    let mut svg = String::new();
    draw(&mut svg, &title, ladder.values(), lengths).map_err(|error| Error::file(path, error))?;
    write_atomically(path, svg.as_bytes())
}

fn draw(
    svg: &mut String,
    title: &str,
    rungs: &[usize],
    lengths: &[usize],
) -> Result<(), Box<dyn std::error::Error>> {
    // The ladder covers the lengths, and the last bin is left empty as a margin.
    let bin_width = rungs.last().map_or(1, |top| top / (BINS - 1) + 1);
    let mut counts = [0; BINS];
    lengths.iter().for_each(|length| counts[length / bin_width] += 1);
    let height = counts.iter().max().map_or(1, |most| most + most / 20 + 1);

    let area = SVGBackend::with_string(svg, (900, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 22))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(0..BINS * bin_width, 0usize..height)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh().label_style(("sans-serif", 15));
    mesh.x_desc("prompt length in tokens, with a line at each bucket").y_desc("prompts").draw()?;

    let bar = |(bin, count): (usize, usize)| {
        Rectangle::new([(bin * bin_width, 0), ((bin + 1) * bin_width, count)], BARS.filled())
    };
    chart.draw_series(counts.into_iter().enumerate().filter(|&(_, count)| count > 0).map(bar))?;
    chart.draw_series(rungs.iter().map(|&x| PathElement::new([(x, 0), (x, height)], RUNGS)))?;
    Ok(area.present()?)
}
