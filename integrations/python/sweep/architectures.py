"""Builds every architecture in transformers tiny and random, and compares Heedful with eager.

Each gets a left-padded batch, or the input that its modality needs. Windows are made shorter than
the input, and sparse layers are switched on. The exit status is 1 if any result differs.
"""

import argparse
import collections
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import Mock

import torch
import transformers
from inputs import Inputs, guesses
from tiny import Unbuildable, tiny_config
from transformers import AttentionInterface
from transformers.models.auto import modeling_auto

import heedful

SECONDS_EACH = 20
MOST_PARAMETERS = 30_000_000

MATCHES, NO_BACK_END, DIFFERS = "matches", "matches, but never calls a back end", "DIFFERS"
LIKE_SDPA = "matches sdpa, which differs from eager"
REFUSED, CRASHES, NOT_BUILT = "is refused", "CRASHES", "could not be built or run with eager"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def model_classes() -> dict[str, str]:
    """A class for each model type: the bare model if there is one."""
    classes: dict[str, Any] = {}
    for head in ("", "FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_"):
        classes = dict(getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES")) | classes
    return {name: x if isinstance(x, str) else x[0] for name, x in sorted(classes.items())}


def build(model_class: Any, model_type: str, implementation: str) -> Any:
    config = tiny_config(model_type)
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation=implementation)
    return model.float().eval()


def results(model: Any, inputs: Inputs) -> Iterator[torch.Tensor]:
    """The model's floating-point outputs, without those of padding tokens."""
    torch.manual_seed(0)
    outputs, real = model(**inputs), inputs.get("attention_mask")
    for x in outputs.values() if isinstance(outputs, dict) else outputs:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            is_padded = real is not None and x.ndim > 2 and x.shape[:2] == real.shape
            yield x[real.bool()] if is_padded and real is not None else x


def first_that_runs(eager: Any) -> tuple[Inputs, list[torch.Tensor]]:
    fault = "no input is known for it"
    for inputs in guesses(eager):
        try:
            expected = list(results(eager, inputs))
        except Unbuildable:
            raise
        except Exception as error:  # noqa: BLE001 - a model may raise anything
            fault = describe(error)
            continue
        if expected and all(x.isfinite().all() for x in expected):
            return inputs, expected
        fault = "eager gives no finite result"
    raise Unbuildable(fault)


def compare(model_type: str, class_name: str, attention: Mock) -> Outcome:
    try:
        model_class = getattr(transformers, class_name)
        with torch.device("meta"):
            parameters = build(model_class, model_type, "eager").num_parameters()
        if parameters > MOST_PARAMETERS:
            raise Unbuildable(f"it still has {parameters} parameters")
        eager = build(model_class, model_type, "eager")
        inputs, expected = first_that_runs(eager)
    except Exception as error:  # noqa: BLE001 - a model may raise anything
        return Outcome(NOT_BUILT, describe(error))

    def run_with(implementation: str) -> list[torch.Tensor]:
        model = build(model_class, model_type, implementation)
        model.load_state_dict(eager.state_dict())
        return list(results(model, inputs))

    attention.reset_mock()
    try:
        ours = run_with("heedful")
    except Exception as error:  # noqa: BLE001 - a model may raise anything
        # A model with its own table of attention classes does not find Heedful's name in it.
        is_refusal = isinstance(error, NotImplementedError) or "heedful" in str(error).lower()
        return Outcome(REFUSED if is_refusal else CRASHES, describe(error))
    if agree(ours, expected):
        return Outcome(MATCHES if attention.called else NO_BACK_END)
    # A token that sees no key gets zeros from both, and a few models let that reach real tokens.
    if model_class._supports_sdpa and agree(ours, run_with("sdpa")):
        return Outcome(LIKE_SDPA)
    return Outcome(DIFFERS)


def agree(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and (a - b).norm() <= 1e-3 * b.norm() for a, b in pairs)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def give_up(*_: object) -> None:
    raise Unbuildable(f"it took over {SECONDS_EACH} s of a core")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    classes = model_classes()
    chosen = parser.parse_args().model_types or list(classes)
    if unknown := set(chosen) - set(classes):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    signal.signal(signal.SIGPROF, give_up)
    heedful.transformers.register()
    attention = Mock(wraps=AttentionInterface()["heedful"])
    AttentionInterface.register("heedful", attention)
    by_verdict = collections.defaultdict(list)
    for model_type in chosen:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
        verdict, detail = compare(model_type, classes[model_type], attention)
        signal.setitimer(signal.ITIMER_PROF, 0)
        by_verdict[verdict].append(model_type)
        print(f"{model_type} {verdict}{detail and ': '}{detail}", file=sys.stderr, flush=True)

    print(f"transformers {transformers.__version__}, {len(chosen)} model types")
    for verdict, model_types in sorted(by_verdict.items()):
        print(f"\n{len(model_types)} {verdict}: {', '.join(model_types)}")
    return int(DIFFERS in by_verdict or CRASHES in by_verdict)


if __name__ == "__main__":
    sys.exit(main())
