//! Puts a case's tensors in device memory the way that real callers hold them, with poison between.

mod guarded;
mod image;
mod kinds;
mod outputs;
mod tokens;

use std::collections::BTreeSet;

pub(crate) use guarded::Guarded;
use heedful::{Bucket, Device, Inputs, KvLayout, Result};
pub(crate) use image::{Image, Place};
pub use kinds::Staging;
pub(crate) use outputs::StagedOutputs;
pub(crate) use tokens::TokenMap;

use crate::{
    Case, HostTensor,
    host_tensor::{POISON, in_order},
};

/// The capacities of [`Staging::RoomyBucket`], which every drawn batch fits.
pub(crate) const ROOMY_SEQS: usize = 8;
pub(crate) const ROOMY_TOKENS: usize = 256;
pub(crate) const ROOMY_KEYS: usize = 8192;

pub(crate) fn roomy_bucket(shape: &Bucket) -> Bucket {
    let (seqs, keys) = (shape.seqs.max(ROOMY_SEQS), shape.keys.max(ROOMY_KEYS));
    match (shape.query_len, shape.tokens.max(ROOMY_TOKENS)) {
        (0 | 1, _) => Bucket::new(seqs, seqs, 1, keys),
        (_, tokens) => Bucket::new(seqs, tokens, tokens, keys),
    }
}

/// A case's inputs on a device.
pub(crate) struct StagedInputs<'a, D: Device> {
    case: &'a Case,
    pub queries: TokenMap,
    /// `None` for a cache.
    pub keys: Option<TokenMap>,
    buffers: Vec<D::Buffer>,
    qkv: [Located; 3],
    /// The sinks, the slopes, the mask, the bias, the key lists, and K's and V's scales.
    optional: [Option<Located>; 7],
}

/// A tensor's place, and the index of its buffer.
type Located = (Place, usize);

impl<'a, D: Device> StagedInputs<'a, D> {
    pub fn new(device: &D, case: &'a Case) -> Result<Self> {
        let (all, staging) = (|| case.sequences.iter(), &case.staging);
        let queries = TokenMap::new(all().map(|s| s.query_len).collect(), staging);
        let keys = case.paged.is_none();
        let keys = keys.then(|| TokenMap::new(all().map(|s| s.seq_len).collect(), staging));
        let mut images = Vec::new();
        let qkv = stage_qkv(case, &queries, keys.as_ref(), &mut images)?;

        let mut add = |staged: Option<Result<(Place, Image)>>| -> Result<_> {
            let Some((place, image)) = staged.transpose()? else { return Ok(None) };
            images.push(image);
            Ok(Some((place, images.len() - 1)))
        };
        let per_head = |tensor: &HostTensor| stage_in_order(tensor, [1, 1, 1], staging);
        let per_score = |tensor: &HostTensor| stage_scores(tensor, &queries, staging);
        let per_token = |tensor: &HostTensor| stage_tokens(tensor, &queries, staging);
        let per_key = |tensor: &HostTensor| stage_scales(tensor, case, keys.as_ref());
        let optional = [
            add(case.sinks.as_ref().map(per_head))?,
            add(case.alibi_slopes.as_ref().map(per_head))?,
            add(case.mask_tensor.as_ref().map(per_score))?,
            add(case.bias.as_ref().map(per_score))?,
            add(case.key_indices.as_ref().map(per_token))?,
            add(case.k_scales.as_ref().map(per_key))?,
            add(case.v_scales.as_ref().map(per_key))?,
        ];
        let buffers = images.iter().map(|image| image.upload(device)).collect::<Result<_>>()?;
        Ok(Self { case, queries, keys, buffers, qkv, optional })
    }

    /// The inputs of a plan of `seqs`.
    pub fn inputs(&self, seqs: &[usize]) -> Result<Inputs<'_, D::Memory>> {
        let view = |(place, buffer): Located| place.tensor(&*self.buffers[buffer]);
        let per_head = |at| view(at)?.select(0, 0)?.select(0, 0)?.select(0, 0);
        let [q, k, v] = self.qkv;
        let [sinks, slopes, mask, bias, lists, k_scales, v_scales] = self.optional;
        let Case { scale, k_scale, v_scale, softcap, .. } = *self.case;
        let mut inputs = Inputs::new(view(q)?, view(k)?, view(v)?).kv_scales(k_scale, v_scale);
        inputs = scale.map_or(inputs, |scale| inputs.scale(scale));
        inputs = softcap.map_or(inputs, |softcap| inputs.softcap(softcap));
        inputs = sinks.map(per_head).transpose()?.map_or(inputs, |t| inputs.sinks(t));
        inputs = slopes.map(per_head).transpose()?.map_or(inputs, |t| inputs.alibi_slopes(t));
        inputs = lists.map(view).transpose()?.map_or(inputs, |t| inputs.key_indices(t));
        inputs = k_scales.map(view).transpose()?.map_or(inputs, |t| inputs.k_scales(t));
        inputs = v_scales.map(view).transpose()?.map_or(inputs, |t| inputs.v_scales(t));
        let longest = seqs.iter().map(|&seq| self.case.sequences[seq].seq_len).max().unwrap_or(0);
        let per_score = |at| view(at)?.narrow(3, 0..longest);
        inputs = mask.map(per_score).transpose()?.map_or(inputs, |t| inputs.mask(t));
        Ok(bias.map(per_score).transpose()?.map_or(inputs, |t| inputs.bias(t)))
    }
}

fn stage_qkv(
    case: &Case,
    queries: &TokenMap,
    keys: Option<&TokenMap>,
    images: &mut Vec<Image>,
) -> Result<[Located; 3]> {
    let (staging, has) = (&case.staging, |staging| case.staging.contains(&staging));
    let latent = has(Staging::Latent) && v_starts_k(case);
    let fused = has(Staging::Fused) && !latent;
    let heads_first = has(Staging::HeadsFirst) && !fused;
    let of_tokens = |map: &TokenMap, tensor: &HostTensor| {
        let shape = map.shape(tensor.shape()[1], tensor.shape()[2]);
        Place::new(tensor.dtype(), shape, heads_first, staging)
    };
    let of_keys = |tensor| keys.map_or_else(|| cache_place(case, tensor), |m| of_tokens(m, tensor));
    let mut places = [of_tokens(queries, &case.q), of_keys(&case.k), of_keys(&case.v)];
    let buffers = match keys {
        _ if latent => {
            places[2] = places[1];
            places[2].shape[3] = case.v.row_len();
            [0, 1, 1]
        }
        Some(_) if fused => {
            Place::interleave(&mut places, 1);
            [0, 0, 0]
        }
        None if fused => {
            Place::interleave(&mut places[1..], 0);
            [0, 1, 1]
        }
        _ => [0, 1, 2],
    };
    let located: [Located; 3] = std::array::from_fn(|i| (places[i], buffers[i]));
    for sharers in located.chunk_by(|a, b| a.1 == b.1) {
        images.push(Image::new(sharers.iter().map(|(place, _)| place), POISON, staging)?);
    }
    let tensors = [(&case.q, Some(queries)), (&case.k, keys), (&case.v, keys)];
    for ((place, buffer), (tensor, map)) in located.into_iter().zip(tensors) {
        match map {
            Some(map) => images[buffer].store(&place, map.all_indices(place.shape[2]), tensor),
            None => images[buffer].store(&place, cache_rows(case, place), tensor),
        }
    }
    Ok(located)
}

fn v_starts_k(Case { k, v, .. }: &Case) -> bool {
    k.dtype() == v.dtype()
        && k.shape().last() >= v.shape().last()
        && (0..k.rows()).all(|row| k.row(row).starts_with(v.row(row)))
}

/// Where one of a paged case's caches goes, or its scales, as `[pages, page_size, kv_heads, dim]`.
fn cache_place(case: &Case, cache: &HostTensor) -> Place {
    let is_broadcast = cache.shape()[0] != case.k.shape()[0];
    near_place(case, cache).after(if is_broadcast { 0 } else { far_pages(case) })
}

fn near_place(case: &Case, cache: &HostTensor) -> Place {
    let ([pages, page_size, heads], len) = (case.extent(cache), cache.row_len());
    let head_major = case.paged == Some(KvLayout::HeadMajor);
    Place::new(cache.dtype(), [pages, page_size, heads, len], head_major, &case.staging)
}

/// The unused pages that [`Staging::FarPages`] puts before a case's own.
pub(crate) fn far_pages(case: &Case) -> usize {
    if !case.staging.contains(&Staging::FarPages) || case.paged.is_none() || case.k.rows() == 0 {
        return 0;
    }
    let [k, v] = [&case.k, &case.v].map(|cache| near_place(case, cache).outer_stride());
    u32::MAX as usize / k.min(v) + 1
}

/// The indices of a cache's rows, in the order in which its case holds them.
fn cache_rows(case: &Case, place: Place) -> impl Iterator<Item = [usize; 3]> {
    let head_major = case.paged == Some(KvLayout::HeadMajor);
    let [pages, page_size, heads, _] = place.shape;
    let extent = if head_major { [pages, heads, page_size] } else { [pages, page_size, heads] };
    in_order(extent).map(move |[page, a, b]| if head_major { [page, b, a] } else { [page, a, b] })
}

fn stage_scores(
    tensor: &HostTensor,
    queries: &TokenMap,
    staging: &BTreeSet<Staging>,
) -> Result<(Place, Image)> {
    let heads = tensor.shape()[1];
    let repeats = || (heads..tensor.rows()).all(|row| tensor.row(row) == tensor.row(row % heads));
    if staging.contains(&Staging::Broadcast) && tensor.rows() > 0 && repeats() {
        return stage_in_order(tensor, [1, 1, heads], staging);
    }
    stage_tokens(tensor, queries, staging)
}

/// `keys` is `None` for a cache.
fn stage_scales(
    scales: &HostTensor,
    case: &Case,
    keys: Option<&TokenMap>,
) -> Result<(Place, Image)> {
    match keys {
        Some(_) if scales.shape()[0] == 1 => {
            stage_in_order(scales, [1, 1, scales.rows()], &case.staging)
        }
        Some(keys) => stage_tokens(scales, keys, &case.staging),
        None => stage_cache(case, scales),
    }
}

/// Stages a cache or its scales in a buffer of their own.
pub(crate) fn stage_cache(case: &Case, tensor: &HostTensor) -> Result<(Place, Image)> {
    let place = cache_place(case, tensor);
    place.holding(tensor, cache_rows(case, place), &case.staging)
}

/// Stages a packed `[tokens, heads, dim]` or `[tokens, dim]` tensor where `map` puts its tokens.
pub(crate) fn stage_tokens(
    tensor: &HostTensor,
    map: &TokenMap,
    staging: &BTreeSet<Staging>,
) -> Result<(Place, Image)> {
    let heads = if let [_, heads, _] = *tensor.shape() { heads } else { 1 };
    let place = Place::of_tokens(tensor.dtype(), map.shape(heads, tensor.row_len()), staging);
    place.holding(tensor, map.all_indices(heads), staging)
}

/// Stages as many of a tensor's first rows as three outer axes of these sizes hold.
pub(crate) fn stage_in_order(
    tensor: &HostTensor,
    [a, b, c]: [usize; 3],
    staging: &BTreeSet<Staging>,
) -> Result<(Place, Image)> {
    let place = Place::of_tokens(tensor.dtype(), [a, b, c, tensor.row_len()], staging);
    place.holding(tensor, in_order([a, b, c]), staging)
}
