"""One workload's contest: a survey of every peer's forms, then rounds against the contenders."""

import os
import sys
from pathlib import Path
from typing import Self

import torch

from . import ComparisonError, PeerDied
from .heedful import Heedful
from .peers import serves
from .problem import use_default_scale
from .process import PeerProcess
from .results import PeerTime, Row
from .worker import CONTENDS_WITHIN, Worker
from .workload import Workload


class Contest:
    """Heedful and the peers' processes, which live as long as the `with` block."""

    def __init__(
        self, heedful: Heedful, peers: list[str], scratch: Path, rounds: int, seconds: float
    ) -> None:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = str(heedful.threads)
        self._heedful, self._scratch = heedful, scratch
        self._rounds, self._seconds = rounds, seconds
        self._peers = {name: PeerProcess(name, heedful.threads) for name in peers}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._peers.values():
            process.close()

    def versions(self) -> dict[str, str]:
        """Each peer's version. This also waits until they have all started."""
        return {name: process.call(Worker.version) for name, process in self._peers.items()}

    def hold(self, workload: Workload, huge_pages_too: bool) -> Row:
        """With `huge_pages_too`, Heedful is also timed in huge pages, which count for no lead."""
        row = self._hold_or_retry(workload)
        for _ in range(self._rounds if huge_pages_too else 0):
            row.in_huge_pages_ms.append(self._heedful.time(workload, self._seconds, huge=True))
        return row

    def _hold_or_retry(self, workload: Workload) -> Row:
        """Peers crash now and then, so a workload gets a second try with new processes."""
        try:
            return self._hold_once(workload)
        except PeerDied as error:
            print(f"{workload.name}: {error}. Trying once more", file=sys.stderr)
        for name, process in self._peers.items():
            process.close()
            self._peers[name] = PeerProcess(name, self._heedful.threads)
        self.versions()
        return self._hold_once(workload)

    def _hold_once(self, workload: Workload) -> Row:
        surveyed = self._survey(workload)
        limit = CONTENDS_WITHIN * min(surveyed.values())
        rounds: dict[tuple[str, str], list[float]] = {
            entrant: [] for entrant, ms in surveyed.items() if ms <= limit
        }
        for name, process in self._peers.items():
            process.call(Worker.keep, [form for peer, form in rounds if peer == name])

        ours = []
        for _ in range(self._rounds):
            ours.append(self._heedful.time(workload, self._seconds))
            for (peer, form), medians in rounds.items():
                turn = (form, workload.layers, self._seconds)
                medians.append(self._peers[peer].call(Worker.time, *turn))
        for process in self._peers.values():
            process.call(Worker.keep, [])

        forms = [
            PeerTime(peer, form, rounds.get((peer, form), [ms]))
            for (peer, form), ms in surveyed.items()
        ]
        return Row(workload.file.stem, workload.name, ours, forms)

    def _survey(self, workload: Workload) -> dict[tuple[str, str], float]:
        case = self._heedful.save_case(workload, self._scratch)
        use_default_scale(case)
        answer = self._heedful.run(case, self._scratch / "answers")
        surveyed = {
            (name, form): ms
            for name, process in self._peers.items()
            if serves(name, workload.kind)
            for form, ms in process.call(Worker.survey, workload, case, answer).items()
        }
        # A peer may still have these mapped, so the next workload must get new files.
        case.unlink()
        answer.unlink()
        if not surveyed:
            raise ComparisonError(f"no peer agrees with Heedful on {workload.name}")
        return surveyed
