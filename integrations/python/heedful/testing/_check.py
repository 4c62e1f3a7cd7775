"""Running a function on cases, and judging it by Heedful's tolerance."""

import collections
import dataclasses
import inspect
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .._call import ROUNDING_RULES
from ._case import DEFAULTS, Arguments, Case, each_sequence, read, unpaged

_TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A function that lacks these is given the case in a simpler form, or loses nothing that is checked.
_OPTIONAL = {"query_start_loc", "seq_lens", *ROUNDING_RULES}


@dataclasses.dataclass
class Report:
    """What `check` found. Failed and declined cases come with the reason."""

    passed: list[Path] = dataclasses.field(default_factory=list)
    failed: dict[Path, str] = dataclasses.field(default_factory=dict)
    declined: dict[Path, str] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether some case passed, and none failed."""
        return bool(self.passed) and not self.failed

    def __str__(self) -> str:
        lines = [f"FAILED {path.name}: {why}" for path, why in self.failed.items()]
        reasons = collections.Counter(self.declined.values()).most_common()
        lines += [f"declined {count}: {why}" for why, count in reasons]
        counts = (f"{len(cases)} {verdict}" for verdict, cases in vars(self).items())
        return "\n".join([*lines, ", ".join(counts)])


def check(
    function: Callable[..., Any],
    *cases: str | PathLike[str],
    device: str = "cpu",
    zero_unseen: bool = False,
) -> Report:
    """Runs `function` on case files, and on those in folders, with tensors on `device`.

    Keys and values that no query sees hold NaN, to catch a kernel that reads them. `zero_unseen`
    puts zeros there instead.
    """
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    named = [parameter.name for parameter in parameters if parameter.name in DEFAULTS]
    if not takes_all and not {"q", "k", "v"} <= set(named):
        raise TypeError("the function must take arguments named q, k and v")
    candidate, report = _Candidate(function, named, takes_all, device, zero_unseen), Report()
    for path in _files(cases):
        try:
            case = read(path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        try:
            fault = _fault(case, *candidate.run(case))
        except NotImplementedError as refusal:
            report.declined[path] = str(refusal) or "NotImplementedError"
            continue
        except Exception as error:  # noqa: BLE001 - whatever it raises is a finding
            fault = f"{type(error).__name__}: {error}"
        if fault is None:
            report.passed.append(path)
        else:
            report.failed[path] = fault
    return report


def _files(cases: tuple[str | PathLike[str], ...]) -> list[Path]:
    files = []
    for path in map(Path, cases):
        found = sorted(path.rglob("*.safetensors")) if path.is_dir() else [path]
        if not found or not path.exists():
            raise FileNotFoundError(f"{path} is no case file, and holds none")
        files += found
    return files


@dataclasses.dataclass
class _Candidate:
    function: Callable[..., Any]
    named: list[str]
    takes_all: bool
    device: str
    zero_unseen: bool

    def run(self, case: Case) -> tuple[torch.Tensor, torch.Tensor | None]:
        arguments, taken = case.arguments, set(DEFAULTS if self.takes_all else self.named)
        if "block_table" in arguments and "block_table" not in taken:
            arguments = unpaged(arguments)
        if missing := sorted(arguments.keys() - taken - _OPTIONAL):
            raise NotImplementedError(f"the function takes no {missing[0]}")
        if self.zero_unseen:
            stored = arguments.keys() & {"k", "v", "k_scales", "v_scales"}
            arguments = arguments | {name: _finite(arguments[name]) for name in stored}

        calls = [arguments] if "query_start_loc" in taken else list(each_sequence(arguments))
        if not calls:
            raise NotImplementedError("the case has no sequence to call the function with")
        outs, lses = zip(*(self._call(call) for call in calls), strict=True)
        return torch.cat(outs), None if lses[0] is None else torch.cat(lses)

    def _call(self, arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor | None]:
        defaults = DEFAULTS | {"scale": arguments["q"].shape[2] ** -0.5}
        given = {name: (defaults | arguments)[name] for name in self.named}
        given |= arguments if self.takes_all else {}
        moved = {name: x.to(self.device) for name, x in given.items() if torch.is_tensor(x)}
        result = self.function(**given | moved)
        out, lse = result if isinstance(result, tuple) else (result, None)
        return out.cpu(), None if lse is None else lse.cpu()


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.float().nan_to_num(0, 0, 0).to(x.dtype) if x.is_floating_point() else x


def _fault(case: Case, out: torch.Tensor, lse: torch.Tensor | None) -> str | None:
    dtype, expected = case.arguments["q"].dtype, case.expected_out.double()
    if out.dtype != dtype:
        return f"out is {out.dtype}, but must be {dtype}, as q is"
    rms = float(expected[expected.isfinite()].square().mean().sqrt().nan_to_num())
    fault = _difference("out", out, expected, _TOLERANCES[dtype], rms)
    if fault is None and lse is not None and case.expected_lse is not None:
        return _difference("lse", lse, case.expected_lse.double(), _TOLERANCES[dtype], 1)
    return fault


def _difference(
    name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float, floor: float
) -> str | None:
    if got.shape != expected.shape:
        return f"{name} has shape {list(got.shape)}, but must be {list(expected.shape)}"
    is_close = got.double().isclose(expected, tolerance, tolerance * floor, equal_nan=True)
    wrong = (~is_close).nonzero()
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"{name}{list(at)} is {float(got[at]):.6g}, but must be {float(expected[at]):.6g} "
        f"({len(wrong)} of {got.numel()} are wrong)"
    )
