"""`torch.compile`, as the tests want it."""

import torch


def compile_whole(function, backend="aot_eager", **options):
    """A graph break is an error, and nothing that was compiled before is used."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)
