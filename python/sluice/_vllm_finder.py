"""The import hook of `install_as_vllm`, and what each of vLLM's modules holds here."""

import importlib.abc
import importlib.metadata
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import sluice

from . import _vllm_helpers as helpers
from . import metrics
from .compatibility import VLLM_VERSION


def _ours(*names: str) -> dict[str, Any]:
    return {name: getattr(sluice, name) for name in names}


_OUTPUTS = _ours(*(name for name in sluice.__all__ if name.endswith("Output")))
_ASYNC = {"AsyncLLM": sluice.AsyncLLM, "AsyncLLMEngine": sluice.AsyncLLM}
_INPUTS = _ours("PromptType", "TextPrompt", "TokensPrompt")
_PARSER = {"FlexibleArgumentParser": helpers.FlexibleArgumentParser}
_CONFIGS = ["Compilation", "KVTransfer", "Pooler", "Reasoning", "Speculative", "StructuredOutputs"]

_MODULES: dict[str, dict[str, Any]] = {
    "vllm": _ours(*sluice.__all__) | _ASYNC | {"__version__": VLLM_VERSION},
    "vllm.beam_search": _ours("BeamSearchOutput", "BeamSearchSequence"),
    "vllm.config": {f"{name}Config": dict for name in _CONFIGS},  # the flags take them as JSON
    "vllm.distributed": {"cleanup_dist_env_and_memory": helpers.collect_garbage},
    "vllm.distributed.parallel_state": dict.fromkeys(
        ["destroy_model_parallel", "destroy_distributed_environment"], helpers.collect_garbage
    ),
    "vllm.engine.arg_utils": _ours("EngineArgs", "AsyncEngineArgs"),
    "vllm.engine.async_llm_engine": _ASYNC,
    "vllm.entrypoints.llm": _ours("LLM"),
    "vllm.inputs": _INPUTS,
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.logprobs": _ours("Logprob"),
    "vllm.lora.request": _ours("LoRARequest"),
    "vllm.outputs": _OUTPUTS,
    "vllm.pooling_params": _ours("PoolingParams"),
    "vllm.renderers.hf": {"resolve_chat_template": helpers.resolve_chat_template},
    "vllm.sampling_params": _ours(*(name for name in sluice.__all__ if name.endswith(("Params", "Kind")))),
    "vllm.tokenizers": {"get_tokenizer": helpers.get_tokenizer},
    "vllm.transformers_utils.tokenizer": {"get_tokenizer": helpers.get_tokenizer},
    "vllm.utils": _PARSER | {"random_uuid": lambda: uuid.uuid4().hex},
    "vllm.utils.argparse_utils": _PARSER,
    "vllm.utils.print_utils": {"print_embeddings": helpers.print_embeddings},
    "vllm.v1.engine.async_llm": _ASYNC,
    "vllm.v1.metrics.reader": {
        name: getattr(metrics, name) for name in ["Metric", "Counter", "Gauge", "Histogram", "Vector"]
    },
    "vllm.version": {"__version__": VLLM_VERSION},
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return (
            f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}\n"
            if filename == "METADATA"
            else None
        )

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class VllmFinder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        # A package with no folder, so that nothing is taken from a real vLLM beside us.
        is_ours = any(f"{module}.".startswith(f"{name}.") for module in _MODULES)
        return ModuleSpec(name, self, origin="sluice", is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES.get(module.__name__, {}))

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == "vllm":
            yield _Distribution()
