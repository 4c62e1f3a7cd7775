"""What a comparison found, and the file that keeps it."""

import json
import shutil
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from . import ComparisonError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PeerTime:
    """One form of one peer, with each round's median. One that did not contend has the survey's."""

    peer: str
    form: str
    medians_ms: list[float]

    @property
    def ms(self) -> float:
        return min(self.medians_ms)


@dataclass(frozen=True)
class Row:
    """One workload. `group` is the name of its file."""

    group: str
    name: str
    heedful_medians_ms: list[float]
    forms: list[PeerTime]
    in_huge_pages_ms: list[float] = field(default_factory=list)
    """Heedful's medians in huge pages, if they were asked for."""

    @property
    def heedful_ms(self) -> float:
        return min(self.heedful_medians_ms)

    @property
    def fastest(self) -> PeerTime:
        return min(self.forms, key=lambda form: form.ms)

    @property
    def ratio(self) -> float:
        """Heedful's speed over the fastest peer's."""
        return self.fastest.ms / self.heedful_ms

    def peer_ms(self, peer: str) -> float | None:
        return min((form.ms for form in self.forms if form.peer == peer), default=None)


def geometric_mean(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows)


@dataclass(frozen=True)
class Results:
    machine: str
    versions: dict[str, str]
    rounds: int
    rows: list[Row]
    same_page_size: bool = False
    """Release 0.1 gave huge pages to Heedful alone."""

    @property
    def pages(self) -> str:
        return "No side has huge pages" if self.same_page_size else "Only Heedful has huge pages"

    def groups(self) -> dict[str, list[Row]]:
        return {
            group: [row for row in self.rows if row.group == group]
            for group in dict.fromkeys(row.group for row in self.rows)
        }

    def save(self, path: Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | asdict(self)
        write_atomically(path, json.dumps(fields, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            version = fields.pop("format_version", None) if isinstance(fields, dict) else None
            if version != FORMAT_VERSION:
                raise ValueError(f"format_version is {version}, but must be {FORMAT_VERSION}")
            rows = [
                Row(**row | {"forms": [PeerTime(**form) for form in row["forms"]]})
                for row in fields.pop("rows")
            ]
            # This reads every time, so that a damaged one is found now.
            geometric_mean(rows)
            return cls(**fields, rows=rows)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ComparisonError(f"{path} is not as --save writes it: {error}") from error


def write_atomically(path: Path, text: str) -> None:
    """A link is followed, and a file keeps its mode. A pipe or a device is written to."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
