"""Fetches what every check needs, while ggml compiles. Later, each would be made on first use."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import hosts
import models

if __name__ == "__main__":
    hosts.source()
    with ThreadPoolExecutor() as pool:
        jobs: list[Future[Any]] = [
            pool.submit(hosts.operator_tests_object),
            pool.submit(hosts.native, "ggml"),
            pool.submit(lambda: [hosts.prebuilt(name) for name in ("llama-9222", "ollama")]),
            pool.submit(hosts.pywhispercpp),
            pool.submit(lambda: [models.smollm2(), models.hybrid()]),
        ]
        for job in jobs:
            job.result()
