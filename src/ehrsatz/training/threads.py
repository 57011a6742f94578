"""A thread pool that processes batches in parallel: intra-op threads barely help small matrices, and not loops."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

WORKER_COUNT = 2  # fixed, so that results do not depend on the core count
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


@contextmanager
def create_thread_pool() -> Iterator[ParallelMap]:
    """Yield a parallel `map` whose workers divide PyTorch's intra-op threads among them."""
    thread_count = torch.get_num_threads()

    def initialize_worker() -> None:
        torch.set_num_threads(max(1, thread_count // WORKER_COUNT))
        torch.set_flush_denormal(True)

    try:
        torch.set_num_threads(1)  # otherwise the caller's idle threads spin on the workers' cores
        with ThreadPoolExecutor(min(thread_count, WORKER_COUNT), initializer=initialize_worker) as pool:
            yield lambda function, items: list(pool.map(function, items))
    finally:
        torch.set_num_threads(thread_count)
