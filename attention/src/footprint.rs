//! Whether two strided tensors share a byte, for callers who hold addresses rather than borrows.

use std::collections::BTreeMap;

/// The search gives up after this many steps. Real layouts take a few for each axis.
const MAX_STEPS: u32 = 1 << 16;

/// The bytes that a strided tensor covers.
///
/// Rust's borrows keep outputs apart. A binding for another language asks this instead.
///
/// ```
/// use heedful::Footprint;
///
/// // Ten slots of 68 bytes, each with 64 bytes of a key and then its scale in f32.
/// let keys = Footprint::new(4096, 1, &[10, 64], &[68, 1]);
/// assert!(!keys.overlaps(&Footprint::new(4096 + 64, 4, &[10], &[17])));
/// assert!(keys.overlaps(&Footprint::new(4096 + 64, 4, &[10], &[16])));
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Footprint<'a> {
    address: u64,
    element_bytes: usize,
    shape: &'a [usize],
    strides: &'a [usize],
}

impl<'a> Footprint<'a> {
    /// A tensor whose first element is at `address`. Strides count elements.
    pub fn new(
        address: u64,
        element_bytes: usize,
        shape: &'a [usize],
        strides: &'a [usize],
    ) -> Self {
        Self { address, element_bytes, shape, strides }
    }

    /// Whether some byte belongs to both. Tensors that interleave without touching do not overlap.
    /// Strides that are too tangled to tell count as an overlap.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (Some(last), Some(others_last)) = (self.last_byte(), other.last_byte()) else {
            return false;
        };
        if last < other.address.into() || others_last < self.address.into() {
            return false;
        }
        if last.max(others_last) > u64::MAX.into() {
            return true;
        }
        // They meet if steps forward from this one's start, and back from the other's end, span the
        // distance between the two. Steps of one size count alike, whichever tensor takes them.
        let mut steps = BTreeMap::new();
        for (stride, count) in self.axes().chain(other.axes()) {
            *steps.entry(stride).or_insert(0) += count;
        }
        let steps = Vec::from_iter(steps.into_iter().filter(|&(stride, _)| stride > 0));
        can_span(&steps, others_last - u128::from(self.address), &mut 0)
    }

    /// Each axis's stride in bytes and its highest index, an element's own bytes included.
    fn axes(&self) -> impl Iterator<Item = (u128, u128)> {
        let bytes = self.element_bytes as u128;
        let axes = self.strides.iter().zip(self.shape);
        axes.map(move |(&stride, &size)| (stride as u128 * bytes, size as u128 - 1))
            .chain([(1, bytes - 1)])
    }

    fn last_byte(&self) -> Option<u128> {
        let is_empty = self.element_bytes == 0 || self.shape.contains(&0);
        let add = |end: u128, (stride, count): (u128, u128)| {
            end.saturating_add(stride.saturating_mul(count))
        };
        (!is_empty).then(|| self.axes().fold(self.address.into(), add))
    }
}

/// Whether `distance` is a sum of up to `count` steps of each `stride`, which are in rising order.
fn can_span(steps: &[(u128, u128)], distance: u128, taken: &mut u32) -> bool {
    let Some((&(stride, count), finer)) = steps.split_last() else { return distance == 0 };
    let finer_reach: u128 = finer.iter().map(|(stride, count)| stride * count).sum();
    let fewest = distance.saturating_sub(finer_reach).div_ceil(stride);
    (fewest..=count.min(distance / stride)).any(|count| {
        *taken += 1;
        *taken > MAX_STEPS || can_span(finer, distance - count * stride, taken)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn bytes(footprint: &Footprint<'_>) -> HashSet<u128> {
        footprint.axes().fold([footprint.address.into()].into(), |starts, (stride, count)| {
            (0..=count).flat_map(|i| starts.iter().map(move |start| start + i * stride)).collect()
        })
    }

    #[test]
    fn an_overlap_is_a_shared_byte_and_nothing_less() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let [a, b] = [(); 2].map(|()| {
                let axes = [1..4, 0..40].map(|range| [(); 3].map(|()| rng.usize(range.clone())));
                (rng.u64(..60), 1 << rng.usize(..3), axes)
            });
            let [a, b] = [&a, &b]
                .map(|(at, size, [shape, strides])| Footprint::new(*at, *size, shape, strides));
            assert_eq!(a.overlaps(&b), !bytes(&a).is_disjoint(&bytes(&b)), "{a:?} {b:?}");
        }
    }

    #[test]
    fn halves_of_a_large_fused_cache_are_apart() {
        let (shape, strides) = ([1 << 20, 16, 8, 128], [1 << 15, 2048, 256, 1]);
        let [k, v] = [0, 256].map(|at| Footprint::new(at, 2, &shape, &strides));
        assert!(!k.overlaps(&v) && k.overlaps(&k));
    }
}
