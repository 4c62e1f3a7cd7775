"""Checks of arguments that several functions take."""

import operator
import sys
from typing import Literal

from ._arrays import AnyArray, check_array

KvLayout = Literal["NHD", "HND"]


def is_heads_first(kv_layout: str) -> bool:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout is {kv_layout!r}, but must be 'NHD' or 'HND'")
    return kv_layout == "HND"


def check_count(name: str, count: int | None, least: int) -> None:
    if count is not None and not least <= operator.index(count) <= sys.maxsize:
        raise ValueError(f"{name} is {count}, but must be from {least} to {sys.maxsize}")


def check_no_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}, but must be 0: Heedful is for inference")


def check_shape(name: str, array: AnyArray, shape: tuple[int, ...]) -> None:
    """Checks an array that may be absent."""
    if array is not None and tuple(getattr(array, "shape", ())) != shape:
        check_array(name, array)
        raise ValueError(f"{name} has shape {list(array.shape)}, but must be {list(shape)}")
