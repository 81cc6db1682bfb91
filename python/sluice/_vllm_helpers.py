"""Small things beside vLLM's API that its examples and lm-eval import."""

import argparse
import gc
import re
import sys
from collections.abc import Sequence
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes --max_model_len for --max-model-len. A script's own flag replaces one of the engine's."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.setdefault("conflict_handler", "resolve")
        super().__init__(*arguments, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def with_dashes(found: re.Match[str]) -> str:
            return found[0] if found[0] in self._option_string_actions else found[0].replace("_", "-")

        given = sys.argv[1:] if args is None else args
        return super().parse_known_args([re.sub(r"^--[\w-]+", with_dashes, one) for one in given], namespace)


def get_tokenizer(name: str, *, tokenizer_mode: str = "auto", **options: Any) -> Any:
    """transformers' tokenizer, as in vLLM. That package must be installed."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, use_fast=tokenizer_mode != "slow", **options)


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Any = None, **_: Any
) -> Any:
    if chat_template is not None or tokenizer.chat_template is None:
        return chat_template
    return (
        tokenizer.get_chat_template(tools=tools)
        if isinstance(tokenizer.chat_template, dict)
        else tokenizer.chat_template
    )


def collect_garbage(*_: Any, **__: Any) -> None:
    """There are no process groups to destroy: a model is freed with its last reference."""
    gc.collect()


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = ", ".join([*map(repr, embeds[:4]), *["..."] * (len(embeds) > 4)])
    print(f"{prefix}: [{shown}] (size={len(embeds)})")
