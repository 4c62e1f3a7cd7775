//! The search for a smaller recipe that still fails.

/// Repeats each edit while the failure stays, until none helps or the tries run out.
pub(crate) fn descend<R: Clone + PartialEq, E: IntoIterator<Item: Fn(&mut R)>>(
    recipe: &mut R,
    edits: impl Fn(&R) -> E,
    (mut tries, cost): (usize, fn(&R) -> usize),
    fails: &mut impl FnMut(&R) -> bool,
) {
    let mut before = None;
    while before.replace(recipe.clone()).as_ref() != Some(recipe) {
        for edit in edits(recipe) {
            while tries > 0 {
                let mut smaller = recipe.clone();
                edit(&mut smaller);
                if smaller == *recipe {
                    break;
                }
                tries = tries.saturating_sub(cost(&smaller));
                if !fails(&smaller) {
                    break;
                }
                *recipe = smaller;
            }
        }
    }
}
