"""What PyTorch calls as it is imported, whenever Heedful is installed.

It stands outside the package, so that a program which does not want Heedful does not load it.
"""

import os
import sys
import warnings
from typing import Any

NAME = "heedful"


def list_switch() -> None:
    """Makes `torch.nn.attention.activate_flash_attention_impl("heedful")` work."""
    from torch.nn import attention

    if hasattr(attention, "register_flash_attention_impl"):
        attention.register_flash_attention_impl(NAME, register_fn=_activate)


def _activate() -> Any:
    from heedful._switch import activate

    return activate()


def on_import() -> None:
    list_switch()
    if "heedful" in sys.modules:
        import heedful.ops
    # An exception here would stop PyTorch from being imported at all.
    if (switch := os.environ.get("HEEDFUL_TORCH", "")) not in ("", "0", "1"):
        warnings.warn(f"Heedful is off: HEEDFUL_TORCH is {switch!r}, not 0 or 1", stacklevel=1)
    elif switch == "1":
        try:
            import heedful

            heedful.enable()
        except (ImportError, RuntimeError, ValueError) as error:
            warnings.warn(f"Heedful is off: {error}", stacklevel=1)
