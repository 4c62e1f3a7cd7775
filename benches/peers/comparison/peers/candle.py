"""candle's CPU flash attention, through the small library in `benches/peers/candle`."""

import ctypes
import os
import tomllib
import weakref
from collections.abc import Iterator
from ctypes import byref, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from functools import partial

import torch

from ..calls import DenseCall, Form, Kernel, forms, step_calls
from ..install import CANDLE_LIBRARY, CHECKOUT
from ..problem import DTYPES, Problem
from ..workload import Workload

_LIBRARY = ctypes.CDLL(str(CANDLE_LIBRARY))
_LIBRARY.prepare_one.restype = _LIBRARY.prepare_packed.restype = c_void_p
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.uint32: "u32"}


class _Array(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("dtype", c_char_p), ("shape", c_size_t * 3)]


def version() -> str:
    packages = tomllib.loads((CHECKOUT / "integrations/candle/Cargo.lock").read_text())["package"]
    return str(next(package["version"] for package in packages if package["name"] == "candle-nn"))


def offered(workload: Workload) -> list[Form]:
    # The packed kernel has no chunks, and takes a left window alone to be causal.
    is_one_sided = (workload.window_left is None) != (workload.window_right is None)
    can_pack = workload.chunk is None and (workload.causal or not is_one_sided)
    packed = [
        Form(dtype, packed=True) for dtype in ("f32", "f16") if dtype in ("f32", workload.dtype)
    ]
    return forms(workload, DTYPES, folds=[True, False]) + (packed if can_pack else [])


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    os.environ["CANDLE_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    if form.packed:
        prepared = [
            (handle, problem.qkv[0].shape) for handle in _packed(problem, DTYPES[form.dtype])
        ]
    else:
        prepared = [(_one(call), call.q.shape) for call in step_calls(problem, form)]

    def result(index: int) -> torch.Tensor:
        handle, shape = prepared[index]
        out = torch.empty(shape)
        _LIBRARY.run_into(handle, c_void_p(out.data_ptr()), c_size_t(out.numel()))
        return out.transpose(0, 1) if form.packed else out

    kernel = Kernel.of_calls([partial(_LIBRARY.run, handle) for handle, _ in prepared], result)
    for handle, _ in prepared:
        weakref.finalize(kernel, _LIBRARY.release, handle)
    return kernel


def _arrays(tensors: list[torch.Tensor]) -> ctypes.Array[_Array]:
    """Describes contiguous tensors, which the caller must keep alive."""
    described = [
        _Array(x.data_ptr(), _TYPE_NAMES[x.dtype].encode(), tuple(x.shape)) for x in tensors
    ]
    return (_Array * len(described))(*described)


def _one(call: DenseCall) -> c_void_p:
    qkv = [x[0].transpose(0, 1).contiguous() for x in (call.q, call.k, call.v)]
    bias = [] if call.is_full or call.is_causal else [call.bias(call.q.dtype)[None]]
    handle = _LIBRARY.prepare_one(
        _arrays(qkv), c_bool(call.is_causal), _arrays(bias) if bias else None
    )
    return c_void_p(handle)


def _packed(problem: Problem, dtype: torch.dtype) -> Iterator[c_void_p]:
    workload = problem.workload
    qkv = [x.to(dtype) for x in problem.qkv]
    lengths = [torch.tensor([[x]], dtype=torch.uint32) for x in zip(*workload.seqs, strict=True)]
    sides = (workload.window_left, None if workload.causal else workload.window_right)
    window = (c_int64 * 2)(*(-1 if side is None else side for side in sides))
    for _ in range(workload.layers):
        arguments = (_arrays(qkv), _arrays(lengths), c_bool(workload.causal), byref(window))
        yield c_void_p(_LIBRARY.prepare_packed(*arguments))
