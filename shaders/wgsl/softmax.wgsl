// Softmax without infinities or NaNs, which WGSL may assume never occur.
//
// A score is held as its rank: a u32 that orders as the score does, with one value below all
// others for a hidden key and one above for a NaN. A maximum of ranks is exact in any order, can
// be taken by an atomic, and carries a NaN to the end. Scores stay in natural logs, so that the
// most negative bias does not overflow.

const HIDDEN = 0u;
const POISONED = 0xffffffffu;

// -inf hides a key. +inf poisons its row, as inf - inf would.
fn rank_of(bits: vec4u) -> vec4u {
    let ordered = select(bits | vec4(SIGN), ~bits, bits >= vec4(SIGN));
    let special = select(vec4(POISONED), vec4(HIDDEN), bits == vec4(NEGATIVE_INFINITY));
    return select(special, ordered, is_finite(bits));
}

fn is_score(rank: vec4u) -> vec4<bool> {
    return (rank != vec4(HIDDEN)) & (rank != vec4(POISONED));
}

// It means nothing for a rank that is not a score.
fn unranked(rank: vec4u) -> vec4f {
    return bitcast<vec4f>(unranked_bits(rank));
}

fn unranked_bits(rank: vec4u) -> vec4u {
    return select(~rank, rank & vec4(~SIGN), rank >= vec4(SIGN));
}

// Zero for a rank that is not a score.
fn score_of(rank: vec4u) -> vec4f {
    return bitcast<vec4f>(select(vec4(0u), unranked_bits(rank), is_score(rank)));
}

// exp(score - top), where no rank is above its top. It is zero unless both are scores, and exactly
// one if they are equal, so that keys which a row does not see change none of its bits.
fn weight_of(rank: vec4u, top: vec4u) -> vec4f {
    // The difference of two halves cannot overflow.
    let half_gap = 0.5 * score_of(rank) - 0.5 * score_of(top);
    let counts = is_score(rank) & is_score(top) & (half_gap > vec4(-43.0));
    let weight = exp(2.0 * clamp(half_gap, vec4(-43.0), vec4(0.0)));
    return select(vec4(0.0), select(weight, vec4(1.0), rank == top), counts);
}
