//! A node's sequences, and where their keys lie.

use std::ops::Range;

use heedful::{Batch, DType, KeyRanges, Result, Sequence, ensure};

use super::mask::Scores;
use crate::tensor::Node;

/// The batch, and whether it is paged.
///
/// A list of `cells` is a block table with one key to a page. But llama.cpp's are mostly just one
/// run, which is quicker to plan and to read. The mask hides a list's padding, which is negative, so
/// that may stand for any cell.
pub fn of(
    scores: Scores,
    k: &Node,
    cells: Option<&Node>,
    ranges: Option<&KeyRanges>,
) -> Result<(Batch, bool)> {
    let ([_, cached, _, caches], streams) = (k.ne, scores.streams);
    let Some(cells) = cells else {
        ensure!(streams.is_multiple_of(caches), "Q has {streams} streams, but K has {caches}");
        let places = (0..streams).map(|stream| (stream / (streams / caches), 0));
        return Ok((in_runs(scores, places, ranges), false));
    };
    cells.input("the list of cells", DType::I32)?;
    let shape = &cells.ne[1..];
    ensure!(shape == [streams, 1, 1], "there are {shape:?} lists of cells, for {streams} streams");
    let lists = (0..streams).map(|stream| cells.row::<i32>([stream, 0, 0]));
    let runs: Option<Vec<_>> = lists.clone().map(|list| start_of_run(list, cached)).collect();
    if let Some(starts) = runs {
        return Ok((in_runs(scores, starts.into_iter().map(|start| (0, start)), ranges), false));
    }
    let mut batch = Batch::new();
    for (stream, list) in lists.enumerate() {
        let sequence = Sequence::new(scores.tokens, scores.keys).queries_at(stream, 0);
        batch.push_paged(sequence, list.iter().map(|&cell| cell.max(0)));
    }
    Ok((batch, true))
}

fn start_of_run(list: &[i32], cached: usize) -> Option<usize> {
    let start = usize::try_from(list[0]).ok().filter(|start| start + list.len() <= cached)?;
    let follows = |(index, &cell): (usize, &i32)| (cell < 0) | (cell == (start + index) as i32);
    list.iter().enumerate().fold(true, |all, each| all & follows(each)).then_some(start)
}

/// Each stream's keys are one run, from its place in the cache: a row, and a cell.
///
/// A stream may hold many requests. Neighbouring tokens are computed together, each on the keys of
/// all, so a token that shares few with the one before starts a sequence of its own.
fn in_runs(
    scores: Scores,
    places: impl Iterator<Item = (usize, usize)>,
    ranges: Option<&KeyRanges>,
) -> Batch {
    let mut batch = Batch::new();
    for (stream, (row, start)) in places.enumerate() {
        let is_stranger = |token: &usize| {
            let query = stream * scores.tokens + token;
            ranges.is_some_and(|all| share_few(all.of_query(query - 1), all.of_query(query)))
        };
        let mut first = 0;
        for end in (1..scores.tokens).filter(is_stranger).chain([scores.tokens]) {
            let sequence = Sequence::new(end - first, scores.keys);
            batch.push(sequence.queries_at(stream, first).keys_at(row, start));
            first = end;
        }
    }
    batch
}

/// Whether less than half of the keys of `before` are also those of `after`.
fn share_few(before: &[Range<u32>], after: &[Range<u32>]) -> bool {
    let overlap = |a: &Range<u32>, b: &Range<u32>| (a.start.max(b.start)..a.end.min(b.end)).len();
    let shared: usize = before.iter().flat_map(|a| after.iter().map(|b| overlap(a, b))).sum();
    2 * shared < before.iter().map(Range::len).sum()
}
