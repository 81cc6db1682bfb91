"""What the tests of KV transfer share."""

import json
import os
import random
import shutil
from pathlib import Path
from typing import Any

from support.server import Server

BLOCK = 32
FLAGS = ["--threads", 1, "--max-model-len", 2048, "--served-model-name", "tiny", "--language-model-only"]


def transfer_config(connector: str, role: str = "kv_both", **extra: Any) -> list[str]:
    """Unless it is given, the timeout is one that a busy machine cannot reach."""
    config = {"kv_connector": connector, "kv_role": role}
    config["kv_connector_extra_config"] = {"timeout_seconds": 60, **extra}
    return ["--kv-transfer-config", json.dumps(config)]


def valkey_program(name: str) -> str:
    prefix = Path(os.environ.get("SLUICE_VALKEY_PREFIX", Path.home() / ".cache/sluice-dev/valkey"))
    found = shutil.which(name, path=f"{prefix / 'bin'}:{os.environ['PATH']}")
    assert found, f"{name} is missing; `scripts/setup test` installs it"
    return found


def completion(seed: int, length: int = 200, **more: Any) -> dict[str, Any]:
    prompt = random.Random(seed).choices(range(20, 500), k=length)
    return {"prompt": prompt, "max_tokens": 8, "seed": seed, "logprobs": 3, "ignore_eos": True, **more}


def computed_tokens(server: Server) -> int:
    return int(server.metric("vllm:prompt_tokens_by_source_total", "local_compute"))


def complete(server: Server, request: dict[str, Any]) -> tuple[Any, int]:
    """The reply's logprobs, and how many of the prompt's tokens were computed for it."""
    reply = server.post("/v1/completions", **request)
    usage = reply["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"], computed
