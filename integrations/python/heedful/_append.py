"""Writing new keys and values to a paged cache."""

from . import _native
from ._arrays import Array, Indices, Number, SupportsDLPack, library_of
from ._checks import KvLayout, check_count, is_heads_first
from ._dispatch import for_operator, needs_operator, operators


def append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slot_mapping: Indices,
    *,
    k_scale: Number | None = None,
    v_scale: Number | None = None,
    kv_layout: KvLayout = "NHD",
    padding_page: int | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scales: SupportsDLPack | None = None,
    v_scales: SupportsDLPack | None = None,
) -> None:
    """Writes new keys and values, `[tokens, kv_heads, dim]`, to a paged cache in place.

    Token `i` goes to index `slot_mapping[i] % page_size` of page `slot_mapping[i] // page_size`,
    and is skipped if its slot is negative. Values are rounded to the cache's type, and 8-bit types
    saturate. Give `Plan.run` the same scales and formats. No gradient flows into a cache.

    A `slot_mapping` on a GPU is checked there, so a slot that is repeated or beyond the cache makes
    a later call the error.

    Args:
        k_scale: What K is divided by before it is stored. int8 needs this or `k_scales`.
        kv_layout: As for a `Plan`.
        padding_page: A page whose slots are skipped too, for engines that send all their padding
            tokens there. Any other slot that is repeated is an error.
        k_format: What a uint8 cache holds: ggml's blocks, such as "q8_0" or "q4_0", or the 8-bit
            floats "fp8_e4m3" or "fp8_e5m2".
        k_scales: For an 8-bit cache: float32, shaped like it but with a last axis of groups. If
            there is a scale for each token, it is computed and written. Scales that tokens share,
            such as `[1, 1, kv_heads, 1]`, are divided by.
        v_scale, v_format, v_scales: The same for V.
    """
    check_count("padding_page", padding_page, least=0)
    heads_first = is_heads_first(kv_layout)
    keys, values = (
        (k, k_cache, k_scale, k_format, k_scales),
        (v, v_cache, v_scale, v_format, v_scales),
    )
    if not needs_operator(*keys, *values):
        return _native.append(keys, values, slot_mapping, heads_first, padding_page)

    torch = library_of("k", k)
    names = [
        side + part for side in "kv" for part in ("", "_cache", "_scale", "_format", "_scales")
    ]
    fields = dict(zip(names, keys + values, strict=True)) | {"slot_mapping": slot_mapping}
    with torch.no_grad():
        operators().append(
            **for_operator(fields), heads_first=heads_first, padding_page=padding_page
        )
