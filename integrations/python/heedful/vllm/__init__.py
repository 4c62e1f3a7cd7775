"""Heedful as the attention back end of vLLM on a CPU. `HEEDFUL_VLLM=1` switches it on."""

import os

__all__ = ["register"]

# A later vLLM may give a layer or a step a new meaning, which Heedful would drop in silence.
CHECKED_VERSIONS = ("0.35", "0.36")


def register() -> None:
    """vLLM calls this in each of its processes whenever the package is installed."""
    switch = os.environ.get("HEEDFUL_VLLM", "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise ValueError(f"HEEDFUL_VLLM is {switch!r}, but must be 0 or 1")

    import vllm

    version = getattr(vllm, "__version__", "unknown")
    if ".".join(version.split(".")[:2]) not in CHECKED_VERSIONS:
        raise NotImplementedError(
            f"vLLM's version is {version}, but Heedful was checked only with "
            f"{' and '.join(CHECKED_VERSIONS)}: unset HEEDFUL_VLLM"
        )

    from vllm.logger import init_logger
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not current_platform.is_cpu():
        platform = current_platform.device_name
        raise NotImplementedError(f"HEEDFUL_VLLM is 1, but vLLM runs on {platform}, not the CPU")
    # The CPU platform ignores --attention-backend, so Heedful takes the place of its own.
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}._backend.HeedfulBackend")
    for latent in (AttentionBackendEnum.CPU_MLA, AttentionBackendEnum.AMX_MLA):
        register_backend(latent, f"{__name__}._backend.NoLatentBackend")
    init_logger("vllm.heedful").info_once("Heedful serves attention, under the name CPU_ATTN.")
