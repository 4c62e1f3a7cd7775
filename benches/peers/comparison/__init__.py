"""Timing Heedful against other CPU attention kernels, on the same inputs and in alternation."""


class ComparisonError(Exception):
    """The comparison cannot be made as it was asked for. The text says why."""


class PeerDied(ComparisonError):
    """A peer's process ended in the middle of a call."""
