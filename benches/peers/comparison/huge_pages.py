"""Linux's transparent huge pages, which Heedful's tensors ask for and the peers' do not."""

import ctypes
import os
import sys

_PR_SET_THP_DISABLE = 41


def allow(allowed: bool) -> None:
    """Applies to this process and to all that it starts. Other systems have no such pages."""
    if sys.platform == "linux":
        arguments = map(ctypes.c_ulong, (not allowed, 0, 0, 0))
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_THP_DISABLE, *arguments) != 0:
            raise OSError(ctypes.get_errno(), f"prctl: {os.strerror(ctypes.get_errno())}")
