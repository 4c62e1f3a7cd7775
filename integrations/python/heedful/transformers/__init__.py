"""Heedful as an attention implementation of Hugging Face transformers."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="heedful"` work. Calling it again does no harm."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._attention import attention
    from ._hybrid import serve_linear_layers
    from ._mask import step_mask
    from ._minimax import pass_padding_on
    from ._paged import serve_continuous_batching
    from ._unused import refuse_models_that_never_call

    AttentionInterface.register("heedful", attention)
    # Without a mask function, transformers would pass no mask at all.
    AttentionMaskInterface.register("heedful", step_mask)
    pass_padding_on()
    serve_continuous_batching()
    serve_linear_layers()
    refuse_models_that_never_call()
