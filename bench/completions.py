"""Requests to a local server, for the benchmarks that time single replies."""

import json
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "sluice"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds: float


def post(url: str, body: dict[str, Any]) -> Any:
    return OPENER.open(
        urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    )


def complete(url: str, request: dict[str, Any]) -> Reply:
    start = time.perf_counter()
    with post(f"{url}/v1/completions", request | {"ignore_eos": True}) as answer:
        reply = json.load(answer)
    return Reply(
        reply["choices"][0]["text"], reply["usage"]["completion_tokens"], time.perf_counter() - start
    )
