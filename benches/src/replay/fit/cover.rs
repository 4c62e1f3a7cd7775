//! Chooses the few buckets in which many weighted shapes cost least.
//!
//! This is facility location, which has no quick exact answer. Buckets are added by their gain,
//! and then each is swapped for the best that could take its place, until none moves.

use heedful::{Bucket, bucket::CostModel};

const MAX_SWEEPS: usize = 8;
/// Of a total that is about 1. Anything less is rounding, and is not worth a compile.
const LEAST_GAIN: f64 = 1e-7;

/// Improves on `start`, whose first bucket covers every shape and always stays.
pub fn cheapest(
    shapes: &[(Bucket, f64)],
    start: Vec<Bucket>,
    most: usize,
    costs: &CostModel,
) -> Vec<Bucket> {
    let candidates = shapes.iter().map(|&(bucket, _)| bucket).chain(start.iter().copied());
    let candidates = Vec::from_iter(candidates.map(|bucket| (bucket, costs.cost(&bucket, 0))));
    let mut search = Search {
        shapes,
        chosen: (shapes.len()..candidates.len()).collect(),
        paid: vec![0.0; shapes.len()],
        gains: vec![0.0; candidates.len()],
        candidates,
    };
    search.settle();
    for _ in 0..MAX_SWEEPS {
        let before = search.total();
        while search.chosen.len() < most && search.add_best() {}
        for _ in 1..search.chosen.len() {
            search.chosen.remove(1);
            search.settle();
            search.add_best();
        }
        if before - search.total() < LEAST_GAIN {
            break;
        }
    }
    search.chosen.iter().map(|&index| search.candidates[index].0).collect()
}

struct Search<'a> {
    shapes: &'a [(Bucket, f64)],
    /// Each with the price of a pass in it.
    candidates: Vec<(Bucket, f64)>,
    chosen: Vec<usize>,
    /// For each shape, the price of the cheapest chosen bucket that covers it.
    paid: Vec<f64>,
    /// For each candidate, what choosing it would save.
    gains: Vec<f64>,
}

impl Search<'_> {
    fn total(&self) -> f64 {
        self.shapes.iter().zip(&self.paid).map(|((_, weight), paid)| weight * paid).sum()
    }

    fn add_best(&mut self) -> bool {
        let best = self.gains.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
        let Some((index, _)) = best.filter(|&(_, &gain)| gain > LEAST_GAIN) else { return false };
        self.chosen.push(index);
        self.settle();
        true
    }

    /// Brings the prices and gains up to date. Few shapes change their bucket, so this is quick.
    fn settle(&mut self) {
        let mut chosen = Vec::from_iter(self.chosen.iter().map(|&index| self.candidates[index]));
        chosen.sort_by(|a, b| a.1.total_cmp(&b.1));
        for ((shape, weight), paid) in self.shapes.iter().zip(&mut self.paid) {
            let cheapest = chosen.iter().find(|(bucket, _)| bucket.covers(shape));
            let (was, is) = (*paid, cheapest.map_or(*paid, |&(_, price)| price));
            if is == was {
                continue;
            }
            for ((bucket, price), gain) in self.candidates.iter().zip(&mut self.gains) {
                if *price < is.max(was) && bucket.covers(shape) {
                    *gain += weight * ((is - price).max(0.0) - (was - price).max(0.0));
                }
            }
            *paid = is;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_swap_undoes_a_greedy_choice() {
        let row = |tokens| Bucket::new(1, tokens, tokens, tokens);
        let shapes =
            [(10, 0.9), (30, 0.2), (50, 0.9)].map(|(tokens, weight)| (row(tokens), weight));
        let costs = CostModel::new(1.0, 0.0, 0.0).unwrap();
        let mut chosen = cheapest(&shapes, vec![row(100), row(30)], 3, &costs);
        chosen.sort();
        assert_eq!(chosen, [10, 50, 100].map(row));
    }
}
