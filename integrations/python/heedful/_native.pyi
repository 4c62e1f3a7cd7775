from collections.abc import Sequence
from os import PathLike
from typing import final

from ._arrays import AnyArray, Indices, Table
from ._call import Call, Placed, Rules

VERSION: str

@final
class Runtime:
    def __new__(cls, threads: int | None, openmp_host: str | None) -> Runtime: ...

@final
class Plan:
    @staticmethod
    def packed(
        rules: Rules,
        query_start_loc: Indices,
        seq_lens: Indices,
        block_table: Table | None,
        q_offsets: Indices | None,
        k_offsets: Indices | None,
    ) -> Plan: ...
    @staticmethod
    def padded(rules: Rules, sequences: Sequence[Placed]) -> Plan: ...
    @property
    def tokens(self) -> int: ...
    def run(self, runtime: Runtime, call: Call, out: AnyArray, lse: AnyArray | None) -> None: ...
    def save_case(
        self, path: str | PathLike[str], call: Call, expected_out: AnyArray | None
    ) -> None: ...

def append(
    runtime: Runtime,
    new: tuple[AnyArray, AnyArray],
    caches: tuple[AnyArray, AnyArray],
    scales: tuple[float, float],
    slot_mapping: Indices,
    heads_first: bool,
) -> None: ...
def merge_states(
    runtime: Runtime, outs: AnyArray, lses: AnyArray, out: AnyArray, lse: AnyArray
) -> None: ...
