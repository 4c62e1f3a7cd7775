"""Timing Heedful against other CPU attention kernels, on the same inputs and in alternation."""


class ComparisonError(Exception):
    """The comparison cannot be made as it was asked for. The text says why."""
