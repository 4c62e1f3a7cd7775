"""Writing new keys and values to a paged cache."""

from . import _direct
from ._arrays import Array, Indices, SupportsDLPack, check_array, is_array, library_of
from ._call import Written
from ._checks import KvLayout, cache_axes, check_count
from ._tracing import for_operator, needs_operator, operators


def append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slot_mapping: Indices,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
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

    A `slot_mapping` on a GPU is never read by the host, so it is not checked: a slot beyond the
    cache is skipped, and no slot may be repeated.

    Args:
        k_scale: What K is divided by before it is stored.
        kv_layout: As for a `Plan`.
        padding_page: A page whose slots are skipped too, for engines that send all their padding
            tokens there. Any other slot that is repeated is an error.
        k_format: What a uint8 cache holds: ggml's blocks "q8_0" or "q4_0", or the 8-bit floats
            "fp8_e4m3" or "fp8_e5m2".
        k_scales: For an 8-bit cache: float32, shaped like it but with a last axis of groups. If
            there is a scale for each token, it is computed and written. Scales that tokens share,
            such as `[1, 1, kv_heads, 1]`, are divided by.
        v_scale, v_format, v_scales: The same for V.
    """
    library = library_of("k", k)
    for name, array in (("v", v), ("k_cache", k_cache), ("v_cache", v_cache)):
        library_of(name, array)
    axes = cache_axes(kv_layout)
    check_array("k_scales", k_scales, *axes[:3], "groups")
    check_array("v_scales", v_scales, *axes[:3], "groups")
    check_count("padding_page", padding_page, least=0)
    if is_array(slot_mapping):
        check_array("slot_mapping", slot_mapping)

    heads_first = kv_layout == "HND"
    keys = Written(k, k_cache, k_scale, k_format, k_scales)
    values = Written(v, v_cache, v_scale, v_format, v_scales)
    if not needs_operator(library, (*keys, *values)):
        return _direct.append(library, keys, values, slot_mapping, heads_first, padding_page)
    slots = slot_mapping
    if not isinstance(slots, library.Tensor):
        slots = library.as_tensor(slots, device="cpu")
    sides = for_operator(library, (*keys, *values))
    with library.no_grad():
        operators(library).append(*sides, slots, heads_first, padding_page)
