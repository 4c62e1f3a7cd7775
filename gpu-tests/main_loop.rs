//! Finds a kernel's main loop in a listing of its machine code. Both devices' tests include this.
//!
//! It is the innermost loop with the most products of matrices. Its cost is that of the shortest
//! path which does a tile's work: an aligned tile, with no mask or rescale.

use std::cmp::Reverse;

/// What the search needs to know of an instruction set.
pub struct Dialect {
    pub is_label: fn(&str) -> bool,
    /// The label that a line may jump to, and whether it always does.
    pub jump: fn(&str) -> Option<(&str, bool)>,
    /// The opcode that multiplies matrices.
    pub product: &'static str,
    /// The path has as many lines with any of these as it can.
    pub needed: &'static [&'static str],
}

/// How many of `lines` have this opcode.
pub fn count(lines: &[&str], opcode: &str) -> usize {
    lines.iter().filter(|line| line.split([' ', '.']).any(|word| word == opcode)).count()
}

/// The instructions along the main loop's shortest path, or none if it has no such loop.
pub fn main_loop<'a>(lines: &[&'a str], dialect: &Dialect) -> Vec<&'a str> {
    let Dialect { is_label, jump, product, needed } = *dialect;
    let place = |label| lines.iter().position(|&line| line == label);
    let jumps = Vec::from_iter(lines.iter().map(|line| place(jump(line)?.0)));
    let products = |&(start, end): &(usize, usize)| count(&lines[start..end], product);
    let backward =
        (0..lines.len()).filter_map(|end| Some((jumps[end].filter(|&to| to < end)?, end)));
    let loops = Vec::from_iter(backward.filter(|each| products(each) > 0));
    let is_inner = |a: &(usize, usize)| !loops.iter().any(|b| b != a && a.0 <= b.0 && b.1 <= a.1);
    // A jump back from code that was moved out of line looks like a longer loop.
    let rank = |each: &(usize, usize)| (products(each), Reverse(each.1 - each.0));
    let Some((start, end)) = loops.iter().copied().filter(is_inner).max_by_key(rank) else {
        return Vec::new();
    };

    // From each line, the cost of the best path to the loop's end and that path's next line.
    let mut best: Vec<Option<(i64, Option<usize>)>> = vec![None; lines.len()];
    best[end] = Some((1, None));
    for i in (start..end).rev() {
        let falls_through = jump(lines[i]).is_none_or(|(_, always)| !always);
        let onward =
            jumps[i].filter(|&to| to > i).into_iter().chain(falls_through.then_some(i + 1));
        let is_needed = needed.iter().any(|part| lines[i].contains(part));
        let own = if is_needed { -10_000 } else { i64::from(!is_label(lines[i])) };
        best[i] = onward.filter_map(|next| Some((best[next]?.0 + own, Some(next)))).min();
    }
    let path = std::iter::successors(Some(start), |&i| best[i]?.1);
    path.map(|i| lines[i]).filter(|line| !is_label(line)).collect()
}
