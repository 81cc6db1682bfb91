"""Watches a --kv-cache-dir from outside."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from support.server import Server

PROMISED_SECONDS = 5
QUIET_SECONDS = 0.4

NO_LOOKUP = ["--speculative-config.prompt_lookup_max", 0]  # so that every draft is the draft model's


def wait_until_quiet(folder: Path) -> None:
    """Returns once the server has stopped writing, or when the time that it promises to take is up."""
    start = changed = time.monotonic()
    names: set[str] = set()
    while time.monotonic() < min(changed + QUIET_SECONDS, start + PROMISED_SECONDS):
        time.sleep(0.02)
        current = set(os.listdir(folder))
        if current != names or not current or any(not name.endswith(".kv") for name in current):
            names, changed = current, time.monotonic()


def drafted_before_and_after_restart(
    start: Callable[[], AbstractContextManager[Server]], folder: Path
) -> list[Any]:
    """Two servers' replies to one request. Both must accept drafts, and the second must resume from disk."""
    request = {"prompt": list(range(20, 120)), "max_tokens": 8, "temperature": 0, "logprobs": 0}
    replies = []
    for _ in range(2):
        with start() as server:
            replies.append(server.post("/v1/completions", **request))
            assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
            wait_until_quiet(folder)
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 99]
    return replies
