"""A loaded model, which `LLM` and `AsyncLLM` both drive."""

import os
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from . import _core
from ._bridge import interruptibly, naming
from .engine_args import to_keywords
from .inputs import LoRARequest
from .tokenizer import Tokenizer


class Engine:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        if (
            arguments.get("seed") is None
        ):  # as in vLLM, a script gives the same samples each time that it runs
            arguments = {**arguments, "seed": 0}
        keywords = to_keywords(arguments)
        self.model = interruptibly(lambda: _core.Model(keywords))
        self.name = os.fspath(arguments.get("model") or "")
        self.info = self.model.info()
        self.stop_token_ids = frozenset(self.info.stop_token_ids)
        self.tokenizer = Tokenizer(self)
        self.model_config = SimpleNamespace(
            model=self.name,
            max_model_len=self.info.max_model_len,
            get_vocab_size=self.info.vocab_size.__index__,
        )
        self._adapters: dict[LoRARequest, str] = {}
        self.is_sleeping = False
        self._sleeping_tags: set[str] = set()  # that `wake_up` has yet to name

    def adapter(self, request: LoRARequest | None) -> str:
        """The name under which the engine has the adapter."""
        if request is None:
            return ""
        if request not in self._adapters:
            # Two requests may give one name to different folders.
            name = f"{request.lora_name}-{hash(request) & 0xFFFFFFFFFFFF:x}"
            with naming("lora_request"):
                self.model.load_adapter(name, os.fspath(request.lora_path))
            self._adapters[request] = name
        return self._adapters[request]

    def check_task(self, task: str, method: str) -> None:
        if task not in self.info.tasks:
            raise ValueError(
                f"{method}() needs a model with the task {task!r}, but {self.name} has {self.info.tasks}. "
                "The arguments runner and convert of LLM choose what a model is loaded for."
            )

    def check_chat_template(self, chat_template: str | None) -> None:
        if chat_template not in (None, self.info.chat_template):
            raise ValueError(
                "chat_template cannot change between calls: give it to LLM(..., chat_template=...)"
            )

    def sleep(self, level: int) -> None:
        if level not in (0, 1, 2):
            raise ValueError(f"level must be 0, 1 or 2, but is {level!r}")
        if level > 0:
            self.model.unload(level)
            self._adapters.clear()
            self._sleeping_tags = {"weights", "kv_cache"}
        elif self.model.is_loaded():
            self.model.pause()
        self.is_sleeping = True

    def wake_up(self, tags: Iterable[str] | None) -> None:
        named = set(tags or ())
        if unknown := named - {"weights", "kv_cache", "scheduling"}:
            raise ValueError(
                f"tags may hold 'weights', 'kv_cache' and 'scheduling', but has {min(unknown)!r}"
            )
        self._sleeping_tags = self._sleeping_tags - named if named else set()
        if not self._sleeping_tags:
            interruptibly(self.model.load)
            self.is_sleeping = False
