"""What crosses to the extension module and back: JSON, log lines and error messages."""

import dataclasses
import enum
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from . import _core

T = TypeVar("T")

logger = logging.getLogger("sluice")

# How long a wait may keep log lines, and a signal that another thread received, from Python.
POLL_SECONDS = 0.05


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {name: member for name, member in members if member is not None}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return value.tolist()
    if hasattr(value, "model_dump"):  # such as a message that OpenAI's client returned
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise ValueError(f"{value!r} cannot be written as JSON")


def to_json(fields: Mapping[str, Any]) -> str:
    """A JSON object of the fields that are not None. A fault in one names it."""
    members = []
    for name, value in fields.items():
        if value is None:
            continue
        try:
            members.append(f"{json.dumps(name)}:{json.dumps(value, default=_plain, allow_nan=False)}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is {value!r:.80}: {error}") from None
    return "{" + ",".join(members) + "}"


def as_keywords(message: str) -> str:
    """Respells the engine's --max-model-len as max_model_len. Quoted text is the user's, and stays."""

    def respell(found: re.Match[str]) -> str:
        return found[0] if found[1] is None else found[1].replace("-", "_")

    message = message.replace("unknown flag", "unknown argument").replace("\nSee `sluice serve --help`.", "")
    return re.sub(r'"[^"]*"|`[^`]*`|(?<![\w-])--([a-z][a-z0-9-]*)', respell, message)


def forward_log() -> None:
    for level, line in _core.take_log():
        logger.log(getattr(logging, level.upper()), "%s", as_keywords(line))


@contextmanager
def naming(place: str = "") -> Iterator[None]:
    """Puts the engine's refusals in Python's terms, after the `place` of the input at fault."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        error.args = (f"{place}: " * bool(place) + as_keywords(str(error)),)
        raise
    finally:
        forward_log()


def interruptibly(work: Callable[[], T]) -> T:
    """Runs a long call on a thread, so that Ctrl-C and the log are not kept waiting."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    # A ThreadPoolExecutor would keep the interpreter from exiting until an interrupted download had ended.
    thread = threading.Thread(target=run, daemon=True)
    with naming():
        thread.start()
        while thread.is_alive():
            thread.join(POLL_SECONDS)
            forward_log()
        if errors:
            raise errors.pop()
    return results.pop()
