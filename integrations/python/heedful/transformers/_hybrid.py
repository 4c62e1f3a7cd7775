"""The delta rule and its convolution in hybrid models, such as Qwen3.5 and Kimi Linear.

No back end reaches these layers: each calls functions of its own file by name, and hands them its
keywords. So a hook gives the layers of Heedful's models one more keyword, and those functions are
wrapped to look for it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from .. import _recurrence
from .._call import Keywords
from ._keywords import refuse_unknown

_RULES = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)
# What the hook has made `seq_idx` from, and what is meant for the layers of softmax attention.
_SPENT = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "is_causal", "position_embeddings")


@functools.cache
def serve_linear_layers() -> None:
    """Hooks a model's layers when it is built with Heedful, or switched to it."""

    def then_hook(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def hooked(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            _hook_layers(self, self.config)

        return hooked

    PreTrainedModel.post_init = then_hook(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = then_hook(PreTrainedModel.set_attn_implementation)


def _hook_layers(module: torch.nn.Module, config: Any) -> None:
    config = module.config if isinstance(module, PreTrainedModel) else config
    is_new = config._attn_implementation == "heedful" and "heedful_config" not in vars(module)
    if is_new and any(map(_wrap_functions_of, type(module).__mro__)):
        module.heedful_config = config
        module.register_forward_pre_hook(_mark_call, with_kwargs=True)
    for child in module.children():
        _hook_layers(child, config)


@functools.cache
def _wrap_functions_of(kind: type) -> bool:
    """Whether the class calls any function that Heedful serves, in a file with the delta rule."""
    file = getattr(inspect.unwrap(vars(kind).get("forward", kind)), "__globals__", {})
    # Remote code that copies an older layout hands no keywords on, and lacks this function.
    if "causal_conv1d_forward" not in file or file.keys().isdisjoint(_RULES):
        return False
    served: dict[str, Callable[..., Any]] = dict.fromkeys(_RULES, _rule)
    served |= {"causal_conv1d_forward": _convolve_with_cache, "causal_conv1d_fn": _convolve_dilated}
    methods = [inspect.unwrap(x) for x in vars(kind).values() if inspect.isfunction(x)]
    called = served.keys() & {name for method in methods for name in method.__code__.co_names}
    for name in called:
        _wrap(file["__name__"], name, served[name])
    return bool(called)


@functools.cache
def _wrap(file: str, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(sys.modules[file], name)
    if isinstance(theirs, torch.nn.Module):
        # The package `kernels` has made it the one of its class, which pickles find by this name.
        kind = type(theirs)
        kind.forward = _either(kind.forward, lambda _, *args, **kwargs: ours(*args, **kwargs))
    else:
        setattr(sys.modules[file], name, _either(theirs, ours))


def _either(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def either(*args: Any, heedful: bool = False, **kwargs: Any) -> Any:
        return (ours if heedful else theirs)(*args, **kwargs)

    return either


def _mark_call(layer: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Any, Keywords] | None:
    if layer.heedful_config._attn_implementation != "heedful":
        return None
    hidden = args[0] if args else kwargs["hidden_states"]
    seq_idx, bounds = kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")
    if bounds is not None:
        tokens = torch.arange(hidden.shape[0] * hidden.shape[1], device=bounds.device)
        seq_idx = torch.searchsorted(bounds.long(), tokens, right=True).view(hidden.shape[:2])
    # Only the model's own functions have a backward pass, but alone they refuse packed rows.
    may_learn = torch.is_grad_enabled() and (layer.training or seq_idx is None)
    if may_learn and any(x.requires_grad for x in (hidden, *layer.parameters())):
        return None
    return args, kwargs | {"heedful": True, "seq_idx": seq_idx}


def _rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    seq_idx: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    _refuse_unknown(others)
    call = {"q": q, "k": k, "v": v, "g": g.float(), "beta": beta.float(), "seq_idx": seq_idx}
    call |= {"initial_state": initial_state, "with_state": output_final_state}
    call["normalize_qk"] = use_qk_l2norm_in_kernel
    out, state = _recurrence.dispatch(_recurrence.delta_rule, "delta_rule", call)
    return out, state if output_final_state else None


def _convolve_with_cache(
    conv1d: torch.nn.Conv1d,
    hidden_states: torch.Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    seq_idx: torch.Tensor | None = None,
    **others: Any,
) -> torch.Tensor:
    """Takes and gives `[batch, channels, tokens]`, but in memory the channels stay innermost."""
    _refuse_unknown(others)
    weight, width, earlier = conv1d.weight.squeeze(1), conv1d.kernel_size[0], None
    if cache is not None:
        seen = cache.update_conv_state(
            hidden_states, layer_idx, state_idx=state_idx, conv_kernel_size=width
        )
        if (count := seen.shape[2] - hidden_states.shape[2]) > 0:
            earlier = seen[..., max(count - width + 1, 0) : count].to(weight.dtype)
            earlier = pad(earlier, (width - 1 - count, 0)) if count < width - 1 else earlier
    return _convolve(hidden_states.mT, weight, conv1d.bias, activation, seq_idx, earlier).mT


def _convolve_dilated(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: torch.Tensor | None = None,
    **others: Any,
) -> torch.Tensor:
    """For Qwen4's embeddings of n-grams. Tokens that are `dilation` apart get a row of their own."""
    _refuse_unknown(others)
    tokens = hidden_states.shape[2]
    places = torch.arange(tokens + -tokens % dilation, device=weight.device).clamp(max=tokens - 1)
    places = places.view(-1, dilation).T
    if seq_idx is not None:
        # The cache has put earlier tokens in front, which belong to the first document.
        seq_idx = seq_idx[:, (places - tokens + seq_idx.shape[1]).clamp(min=0)].flatten(0, 1)
    out = _convolve(hidden_states.mT[:, places].flatten(0, 1), weight, bias, activation, seq_idx)
    return out.unflatten(0, (-1, dilation)).transpose(1, 2).flatten(1, 2)[:, :tokens].mT


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    seq_idx: torch.Tensor | None,
    earlier: torch.Tensor | None = None,
) -> torch.Tensor:
    silu = activation in ("silu", "swish")
    call = {"x": x.to(weight.dtype), "weight": weight, "bias": bias, "silu": silu}
    call |= {"initial_state": earlier, "seq_idx": seq_idx}
    out = _recurrence.dispatch(_recurrence.causal_conv, "causal_conv", call)
    return (out if silu or activation is None else ACT2FN[activation](out)).to(x.dtype)


def _refuse_unknown(keywords: Keywords) -> None:
    unspent = {name: value for name, value in keywords.items() if name not in _SPENT}
    refuse_unknown("A layer of linear attention", unspent, has_mask=True)
