"""Checking a user's function against case files."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE, caches, packed, reference
from safetensors.torch import load_file, save_file

import heedful
from heedful.testing import check

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_kernel.py"
example = runpy.run_path(EXAMPLE)["attention"]


@pytest.fixture
def cases(tmp_path):
    (q, k, v), cache = packed(), caches(kv_layout="HND")
    heedful.append(k, v, *cache, SLOTS, kv_layout="HND")
    paged = heedful.Plan(STARTS, SEQ_LENS, TABLE, causal=True, kv_layout="HND")
    paged.save_case(tmp_path / "paged.safetensors", q, *cache, expected=reference(q, k, v)[0])
    expected, _ = reference(q, k, v, lambda p, j: (j <= p) & (j > p - 3))
    window = heedful.Plan(STARTS, SEQ_LENS, sliding_window=3)
    k[SEQ_LENS[0]] = torch.nan
    window.save_case(tmp_path / "window.safetensors", q, k, v, expected=expected)
    return tmp_path


def test_a_simple_function_gets_simple_calls_and_declines_the_rest(cases):
    report = check(example, cases)
    assert report.ok and [path.stem for path in report.passed] == ["paged"]
    assert str(report).splitlines() == [
        "declined 1: the function takes no window_left",
        "1 passed, 0 failed, 1 declined",
    ]
    assert not check(lambda q, k, v: q, cases).ok


def test_a_function_may_take_everything(cases):
    def everything(q, k, v, **arguments):
        return heedful.Plan(**arguments).run_with_lse(q, k, v)

    assert len(check(everything, cases).passed) == 2


@pytest.mark.parametrize(
    "function, fault",
    [
        (lambda q, k, v, causal, scale: example(q, k, v, False, scale), "are wrong"),
        (lambda q, k, v, causal, scale: example(q, k, v, causal, scale) * 1.001, "are wrong"),
        (lambda q, k, v, causal, scale: example(q, k, v, causal, scale).half(), "out is torch.f"),
        (lambda q, k, v, causal: q, "out has shape [12, 4, 16]"),
        (lambda q, k, v, causal: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_faults_are_found_and_named(cases, function, fault):
    report = check(function, cases)
    assert not report.ok and fault in report.failed[cases / "paged.safetensors"]


def test_reading_an_unseen_key_fails_unless_that_is_waived(cases):
    def careless(q, k, v, causal, window_left):
        plan = heedful.Plan([0, len(q)], [len(k)], causal=causal, window_left=window_left)
        return plan.run(q, k, v) + 0 * k.sum()

    assert "is nan" in check(careless, cases).failed[cases / "window.safetensors"]
    assert check(careless, cases, zero_unseen=True).ok


@pytest.mark.parametrize(
    "tensors, metadata",
    [({}, {"soft_cap": "3"}), ({}, {"causal": "maybe"}), ({"sinks": torch.ones(3)}, {})],
)
def test_a_case_that_is_not_understood_is_an_error(cases, tensors, metadata):
    save_file(load_file(cases / "window.safetensors") | tensors, cases / "odd", metadata)
    with pytest.raises(ValueError, match=f"odd: .*{next(iter(tensors | metadata))}"):
        check(example, cases / "odd")


@pytest.mark.parametrize("case, status", [("", 0), ("window.safetensors", 1), ("missing", 2)])
def test_the_command_says_whether_the_function_is_right(cases, case, status, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", f"{EXAMPLE}:attention", str(cases / case)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=str(status)):
        runpy.run_module("heedful.testing", run_name="__main__")
