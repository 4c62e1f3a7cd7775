"""Single nodes, computed by any ggml through ctypes. Shapes are NumPy's: outermost axis first."""

import ctypes
import os
import shutil
import tempfile
import time
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
TYPES = {"float32": 0, "float16": 1, "int32": 26}
BLOCKS = {"q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q4_K": 12, "iq4_nl": 20}


class _InitParams(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    """A CPU back end, and a copy of it that no preloaded library can reach."""

    def __init__(self, path: Path) -> None:
        self.served = ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory() as folder:
            self.plain = ctypes.CDLL(shutil.copy(path, folder), os.RTLD_DEEPBIND)
        self.served.ggml_cpu_init()
        self.plain.ggml_cpu_init()


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> c_void_p:
    function = library[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Graph:
    def __init__(self, ggml: Ggml, megabytes: int = 64) -> None:
        self.ggml = ggml
        self.context = self.call("init", _InitParams(megabytes << 20, None, False))
        self.graph = self.call("new_graph", self.context)

    def __del__(self) -> None:
        self.call("free", self.context)

    def call(self, name: str, *arguments: object) -> c_void_p:
        return _call(self.ggml.served, name, *arguments)

    def tensor(self, values: Array, blocks: str | None = None) -> c_void_p:
        kind = BLOCKS[blocks] if blocks else TYPES[values.dtype.name]
        shape = (c_int64 * values.ndim)(*reversed(values.shape))
        tensor = self.call("new_tensor", self.context, kind, values.ndim, shape)
        if blocks:
            floats = np.ascontiguousarray(values, np.float32)
            sizes = map(c_int64, [0, values.size // values.shape[-1], values.shape[-1]])
            data = self.call("get_data", tensor)
            self.call("quantize_chunk", kind, c_void_p(floats.ctypes.data), data, *sizes, None)
        else:
            self.view(tensor, values.dtype)[:] = values.ravel()
        return tensor

    def view(self, tensor: c_void_p, dtype: Any = np.float32) -> Array:
        size, data = self.call("nbytes", tensor).value, self.call("get_data", tensor).value
        assert size and data
        return np.frombuffer((ctypes.c_char * size).from_address(data), dtype)

    def add(self, operator: str, *arguments: object) -> c_void_p:
        converted = [c_float(each) if isinstance(each, float) else each for each in arguments]
        self.node = self.call(operator, self.context, *converted)
        self.call("build_forward_expand", self.graph, self.node)
        return self.node

    def attend(
        self, q: Array, k: Array, v: Array, mask: Array | None, max_bias: float = 0.0
    ) -> c_void_p:
        """Q, K and V are `[streams, heads, tokens or keys, dim]`."""
        self.mask = None if mask is None else self.tensor(mask.astype(np.float16))
        kv = [self.tensor(each.astype(np.float16)) for each in (k, v)]
        scale = float(q.shape[-1] ** -0.5)
        return self.add("flash_attn_ext", self.tensor(q), *kv, self.mask, scale, max_bias, 0.0)

    def timed(self, is_served: bool, threads: int, repeats: int = 1) -> float:
        """Computes the graph, and gives the least time that it took."""
        library = self.ggml.served if is_served else self.ggml.plain
        backend, times = _call(library, "backend_cpu_init"), []
        library.ggml_backend_cpu_set_n_threads(backend, threads)
        for _ in range(repeats):
            start = time.perf_counter()
            status = library.ggml_backend_graph_compute(backend, self.graph)
            times.append(time.perf_counter() - start)
            assert c_int(status).value == 0
        library.ggml_backend_free(backend)
        return min(times)

    def result(self, is_served: bool, threads: int) -> Array:
        """The last node's, flat."""
        self.view(self.node)[:] = np.nan
        self.timed(is_served, threads)
        return self.view(self.node).copy()


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def mask_of(shown: Array) -> Array:
    return np.where(shown, 0, -np.inf).astype(np.float16)


def causal(tokens: int, keys: int, used: int | None = None) -> Array:
    """Whether each of the last `tokens` of `used` cells sees each cell."""
    return np.tri(tokens, keys, (used or keys) - tokens, bool)


def top_k(tokens: int, keys: int, shown: int) -> Array:
    return np.asarray(normal(tokens, keys).argsort() < shown)


def delta_net_inputs(sequences: int, tokens: int, heads: int, dim: int) -> list[Array]:
    """Q, K, V, the gate, beta and the state."""
    k = normal(sequences, tokens, heads, dim)
    gate = -np.abs(normal(sequences, tokens, heads, 1))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return [k[..., ::-1], k, 3 * k[:, ::-1], gate, np.exp(gate), normal(sequences, heads, dim, dim)]
