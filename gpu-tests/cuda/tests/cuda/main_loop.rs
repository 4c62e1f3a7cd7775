//! Finds a kernel's main loop in nvdisasm's listing.
//!
//! It is the innermost loop with the most products of matrices. Its cost is that of the shortest
//! path which holds every product, barrier and wide copy: an aligned tile, with no mask or rescale.

/// The instructions and labels of a listing, in order.
pub fn lines(listing: &str) -> Vec<&str> {
    fn line(text: &str) -> Option<&str> {
        let label = text.strip_suffix(':').filter(|label| label.starts_with(".L_x_"));
        let instruction = text.trim_start().strip_prefix("/*").and_then(|x| x.split_once("*/"));
        label.or(instruction.and_then(|(_, rest)| Some(rest.split_once(';')?.0.trim())))
    }
    listing.lines().filter_map(line).collect()
}

/// How many of `lines` have this opcode.
pub fn count(lines: &[&str], opcode: &str) -> usize {
    lines.iter().filter(|line| line.split([' ', '.']).any(|word| word == opcode)).count()
}

/// The instructions along the main loop's shortest path, or none if it has no such loop.
pub fn main_loop<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let target = |line: &&str| {
        let label =
            line.split_once("`(").filter(|_| count(&[line], "BRA") == 1)?.1.strip_suffix(')')?;
        lines.iter().position(|&other| other == label)
    };
    let jumps = Vec::from_iter(lines.iter().map(target));
    let products = |&(start, end): &(usize, usize)| count(&lines[start..end], "HMMA");
    let backward =
        (0..lines.len()).filter_map(|end| Some((jumps[end].filter(|&to| to < end)?, end)));
    let loops = Vec::from_iter(backward.filter(|each| products(each) > 0));
    let is_inner = |a: &(usize, usize)| !loops.iter().any(|b| b != a && a.0 <= b.0 && b.1 <= a.1);
    let Some((start, end)) = loops.iter().copied().filter(is_inner).max_by_key(products) else {
        return Vec::new();
    };

    // From each line, the cost of the best path to the loop's end and that path's next line.
    let mut best: Vec<Option<(i64, Option<usize>)>> = vec![None; lines.len()];
    best[end] = Some((1, None));
    for i in (start..end).rev() {
        let falls_through = !lines[i].starts_with("BRA `");
        let onward =
            jumps[i].filter(|&to| to > i).into_iter().chain(falls_through.then_some(i + 1));
        let is_needed = ["HMMA", "LDGSTS", "BAR.", "STS.128"].iter().any(|x| lines[i].contains(x));
        let own = if is_needed { -10_000 } else { i64::from(!lines[i].starts_with('.')) };
        best[i] = onward.filter_map(|next| Some((best[next]?.0 + own, Some(next)))).min();
    }
    let path = std::iter::successors(Some(start), |&i| best[i]?.1);
    path.map(|i| lines[i]).filter(|line| !line.starts_with('.')).collect()
}
