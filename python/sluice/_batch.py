"""Runs a list of requests, of any length, to its end."""

import select
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from . import _core
from ._bridge import POLL_SECONDS, forward_log, naming
from ._requests import Request

Result = TypeVar("Result")

UseTqdm = bool | Callable[..., Any]


def _progress_bar(use_tqdm: UseTqdm, total: int) -> Any:
    if not use_tqdm:
        return None
    from tqdm.auto import tqdm

    bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    return bar(total=total, desc="Processed prompts", dynamic_ncols=True)


def run_all(
    count: int,
    make: Callable[[int], Request[Result]],
    place: Callable[[int], str],
    max_num_seqs: int,
    use_tqdm: UseTqdm,
) -> list[Result]:
    """`make` gives the request of an index, and `place` its name in an error. Any exception cancels them all.

    Only enough requests to keep the engine full are open at once, so memory follows the results.
    """
    window = 2 * max_num_seqs
    ready = _core.ReadyList()
    poller = select.poll()
    poller.register(ready.fileno(), select.POLLIN)
    running: dict[int, Request[Result]] = {}
    results: dict[int, Result] = {}
    started = sequences = 0
    progress = None

    def start_more() -> None:
        nonlocal started, sequences
        while started < count and sequences < window:
            with naming(place(started)):
                request = running[started] = make(started)
                request.start(ready, started)
            sequences += request.sequences
            started += 1

    try:
        start_more()
        # A bad prompt must be refused now, not after hours of work on those before it.
        for index in range(started, count):
            with naming(place(index)), closing(make(index)) as request:
                request.start(None, index)
        progress = _progress_bar(use_tqdm, count)
        while running:
            poller.poll(POLL_SECONDS * 1000)
            forward_log()
            for index in ready.take():
                with naming(place(index)):
                    if index not in running or not running[index].update():
                        continue
                    results[index] = running[index].result()
                sequences -= running[index].sequences
                running.pop(index).close()
                if progress is not None:
                    progress.update(1)
            start_more()
    finally:
        for request in running.values():
            request.close()
        if progress is not None:
            progress.close()
    return [results[index] for index in range(count)]
