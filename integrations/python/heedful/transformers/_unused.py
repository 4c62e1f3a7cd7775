"""Models that compute attention themselves, and would take the name "heedful" in silence."""

import functools
import inspect
import sys
from typing import Any

from transformers import AttentionInterface, PreTrainedModel


@functools.cache
def refuse_models_that_never_call() -> None:
    """Makes them raise, as they do for "sdpa". A part of a larger model is left alone."""
    post_init = PreTrainedModel.post_init

    @functools.wraps(post_init)
    def checked(self: Any) -> None:
        post_init(self)
        if self.config._attn_implementation == "heedful" and not _is_part_of_another(self):
            kinds = {kind for module in self.modules() for kind in type(module).__mro__}
            if not any(map(_calls_a_back_end, kinds)):
                raise ValueError(
                    f"{type(self).__name__} never calls an attention back end, so "
                    'attn_implementation="heedful" would change nothing: use "eager"'
                )

    PreTrainedModel.post_init = checked


def _calls_a_back_end(kind: type) -> bool:
    if vars(kind).get("_supports_attention_backend"):
        return True
    module = sys.modules.get(kind.__module__)
    if module is None or module is sys.modules[PreTrainedModel.__module__]:
        return False
    return any(isinstance(value, AttentionInterface) for value in vars(module).values())


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Nothing but the stack tells a model that another is building it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            builder = frame.f_locals.get("self")
            if isinstance(builder, PreTrainedModel) and builder is not model:
                return True
        frame = frame.f_back
    return False
