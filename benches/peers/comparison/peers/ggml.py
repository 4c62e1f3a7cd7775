"""ggml's `flash_attn_ext`, from the libraries that llama-cpp-python compiles for this CPU.

`GGML_LIB_DIR` names a folder with another build of them.
"""

import ctypes
import os
import weakref
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import torch

from ..calls import DenseCall, Form, Kernel, forms, step_calls
from ..install import LIBRARY_SUFFIX
from ..problem import DTYPES, Problem
from ..workload import GGML_BLOCKS, Workload

_PACKAGE, _OWN_BUILD = "llama-cpp-python", os.environ.get("GGML_LIB_DIR")
_FOLDER = Path(_OWN_BUILD or str(distribution(_PACKAGE).locate_file("llama_cpp/lib")))
_BASE, _CPU = (
    ctypes.CDLL(str(_FOLDER / f"libggml-{part}.{LIBRARY_SUFFIX}"), ctypes.RTLD_GLOBAL)
    for part in ("base", "cpu")
)
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_OVERHEAD_BYTES = 8192


class _InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


def version() -> str:
    if _OWN_BUILD:
        return "from GGML_LIB_DIR"
    return f"from {_PACKAGE} {distribution(_PACKAGE).version}"


def offered(workload: Workload) -> list[Form]:
    # Q is always f32, and blocks are never converted.
    return forms(workload, ["f32"] if workload.blocks else DTYPES, folds=[True, False])


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    contexts, nodes, shapes = [], [], []
    for call in step_calls(problem, form):
        inputs = 8 * call.q.numel() + call.k.nbytes + call.v.nbytes + 2 * call.visible.numel()
        contexts.append(_context(inputs))
        nodes.append(_node(contexts[-1], call, problem.workload.blocks))
        shapes.append(call.q[0].transpose(0, 1).shape)

    contexts.append(_context(_OVERHEAD_BYTES * len(nodes)))
    graph = _pointer(_BASE, "ggml_new_graph_custom", contexts[-1], c_size_t(8 * len(nodes)), False)
    for node in nodes:
        _BASE.ggml_build_forward_expand(graph, node)
    backend = _pointer(_CPU, "ggml_backend_cpu_init")
    _CPU.ggml_backend_cpu_set_n_threads(backend, threads)

    def result(index: int) -> torch.Tensor:
        out = torch.empty(shapes[index])
        ctypes.memmove(out.data_ptr(), _pointer(_BASE, "ggml_get_data", nodes[index]), out.nbytes)
        return out.transpose(0, 1)

    kernel = Kernel(partial(_BASE.ggml_backend_graph_compute, backend, graph), len(nodes), result)
    weakref.finalize(kernel, _BASE.ggml_backend_free, backend)
    for context in contexts:
        weakref.finalize(kernel, _BASE.ggml_free, context)
    return kernel


def _pointer(library: ctypes.CDLL, name: str, *arguments: object) -> c_void_p:
    function = getattr(library, name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _context(size: int) -> c_void_p:
    return _pointer(_BASE, "ggml_init", _InitParams(size + _OVERHEAD_BYTES, None, False))


def _node(context: c_void_p, call: DenseCall, blocks: str | None) -> c_void_p:
    def copy(x: torch.Tensor) -> c_void_p:
        if blocks and x.dtype == torch.uint8:
            kind, sizes = GGML_BLOCKS[blocks], (*x.shape[:-1], call.q.shape[-1])
        else:
            kind, sizes = _TYPES[x.dtype], x.shape
        shape = (c_int64 * x.dim())(*reversed(sizes))
        tensor = _pointer(_BASE, "ggml_new_tensor", context, kind, x.dim(), shape)
        ctypes.memmove(_pointer(_BASE, "ggml_get_data", tensor), x.data_ptr(), x.nbytes)
        return tensor

    mask = None if call.is_full else copy(call.bias(torch.float16))
    tensors = (copy(call.q.float()), copy(call.k), copy(call.v), mask)
    no_alibi = no_softcap = c_float(0)
    numbers = (c_float(call.scale), no_alibi, no_softcap)
    return _pointer(_BASE, "ggml_flash_attn_ext", context, *tensors, *numbers)
