"""The peers, one to a module. A module is imported only in the process that times it."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from ..workload import Kind

if TYPE_CHECKING:
    from ..calls import Form, Kernel
    from ..problem import Problem
    from ..workload import Workload

PEERS = {
    "pytorch": "PyTorch",
    "ggml": "ggml",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "candle": "candle",
    "flex": "FlexAttention",
    "vllm": "vLLM",
    "function": "Your function",
}
LIBRARIES = [name for name in PEERS if name != "function"]
INSTALLED = [name for name in LIBRARIES if name != "vllm"]
ON_PYTORCH = ("pytorch", "flex", "vllm", "function")
"""Those that work on PyTorch's threads."""
FUNCTION_VARIABLE = "HEEDFUL_PEER_FUNCTION"
"""Tells the process of the peer "function" which one, as FILE.py:NAME."""

_KINDS = {
    "onnxruntime": (Kind.DENSE, Kind.LINEAR),
    "ggml": (Kind.DENSE, Kind.QUANTIZED),
    "flex": (Kind.SPARSE,),
}


def serves(name: str, kind: Kind) -> bool:
    return kind in _KINDS.get(name, (Kind.DENSE,))


class Peer(Protocol):
    """What each module defines."""

    def version(self) -> str: ...

    def offered(self, workload: "Workload") -> "list[Form]":
        """The forms that might be the fastest."""

    def prepare(self, problem: "Problem", form: "Form", threads: int) -> "Kernel":
        """Does all that need not be repeated in a step: copies, conversions and compiling."""


def load(name: str) -> Peer:
    return cast(Peer, importlib.import_module(f".{name}", __name__))
