"""Watches a --kv-cache-dir from outside."""

import os
import time
from pathlib import Path

PROMISED_SECONDS = 5
QUIET_SECONDS = 0.4


def wait_until_quiet(folder: Path) -> None:
    """Returns once the server has stopped writing, or when the time that it promises to take is up."""
    start = changed = time.monotonic()
    names: set[str] = set()
    while time.monotonic() < min(changed + QUIET_SECONDS, start + PROMISED_SECONDS):
        time.sleep(0.02)
        current = set(os.listdir(folder))
        if current != names or not current or any(not name.endswith(".kv") for name in current):
            names, changed = current, time.monotonic()
