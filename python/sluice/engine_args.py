"""The engine's settings. They are the flags of `sluice serve`, with underscores."""

import argparse
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _core
from ._bridge import to_json

_FLAGS = [(spellings.split(), kind, help) for spellings, kind, help in _core.flags()]
_KINDS = {
    spellings[0][2:].replace("-", "_"): kind for spellings, kind, _ in _FLAGS if spellings[0].startswith("--")
}


def _as_typed(name: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name.endswith("dtype"):
        return str(value).removeprefix("torch.")
    return json.dumps(json.loads(to_json({name: value}))[name])


def to_keywords(arguments: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """Each argument that is set, with its values as they would follow its flag."""
    keywords = []
    for name, value in arguments.items():
        if value is None or (isinstance(value, list | tuple | set | dict) and not value):
            continue
        is_list = _KINDS.get(name) == "list" and isinstance(value, list | tuple | set)
        keywords.append((name, [_as_typed(name, item) for item in (value if is_list else [value])]))
    return keywords


class EngineArgs:
    """The arguments of `LLM`, as an object. One that is None takes the engine's default."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        vars(self).update(dict.fromkeys(_KINDS), model=model, **arguments)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"EngineArgs({', '.join(text for text in given if not text.startswith('hf_token='))})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds the engine's flags, so that `LLM(**vars(parser.parse_args()))` works."""
        group = parser.add_argument_group("Engine")
        options: dict[str, dict[str, Any]] = {
            "switch": {"action": argparse.BooleanOptionalAction},
            "list": {"nargs": "+"},
            "integer": {"type": int},
            "number": {"type": float},
            "text": {},
        }
        for spellings, kind, help in _FLAGS:
            group.add_argument(*spellings, help=help.replace("%", "%%"), **options[kind])
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        return cls(**{name: value for name, value in vars(args).items() if name in _KINDS})


# Scripts call `asdict` and `replace` on it. The constructor is our own, since generating one for some 300
# fields would double the time of the import.
EngineArgs.__annotations__ = dict.fromkeys(_KINDS, Any)
dataclasses.dataclass(EngineArgs, init=False, repr=False, eq=False, match_args=False)

AsyncEngineArgs = EngineArgs
