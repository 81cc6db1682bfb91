"""Measures the front end under --replay: streamed tokens, and the time to take in a warm conversation.

    python bench/front_end.py [--program build/sluice] [--model MODEL]

The server is held to one core. Its rate is also given for each second of its own CPU time, which stays true
when the machine is busy with other work.
"""

import argparse
import ctypes
import http.client
import json
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from typing import Any

CONNECTIONS = 256
ROUNDS = 4
ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
WORDS = [
    "the",
    "river",
    "gate",
    "opens",
    "when",
    "water",
    "is",
    "high",
    "and",
    "closes",
    "again",
    "at",
    "night",
]


def prose(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def cpu_seconds(pid: int) -> float:
    """Of all its threads, also those that have ended."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def call(port: int, route: str, body: Any = None) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET" if body is None else "POST", route, body)
    reply = connection.getresponse()
    text = reply.read().decode()
    connection.close()
    if reply.status != 200:
        raise RuntimeError(text)
    return text


def metric(port: int, name: str) -> float:
    return float(re.findall(rf"^{name}\{{.*\}} (\S+)$", call(port, "/metrics"), re.MULTILINE)[0])


def stream_round(port: int, route: str) -> None:
    """Reads without parsing, so that the client costs far less than the server."""
    question = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"messages": question, "input": question, "stream": True, "store": False})
    request = f"POST {route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with selectors.DefaultSelector() as selector:
        for _ in range(CONNECTIONS):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(request.encode())
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                if not key.data.recv(1 << 16):
                    selector.unregister(key.data)
                    key.data.close()


def measure_streams(port: int, pid: int, route: str) -> str:
    def readings() -> tuple[float, float, float]:
        return metric(port, "vllm:generation_tokens_total"), time.perf_counter(), cpu_seconds(pid)

    before = readings()
    for _ in range(ROUNDS):
        stream_round(port, route)
    tokens, wall, cpu = (after - start for after, start in zip(readings(), before, strict=True))
    return f"{tokens / wall:,.0f} tokens/s; {tokens / cpu:,.0f} for each second of the server's CPU time"


def measure_warm_turn(port: int, pid: int) -> str:
    messages = [{"role": ("user", "assistant")[turn % 2], "content": prose(500, turn)} for turn in range(200)]
    wall, cpu = [], []
    for turn in range(21):
        messages.append({"role": "user", "content": prose(50, 1000 + turn)})
        body = json.dumps({"messages": messages, "max_tokens": 1})
        start, cpu_start = time.perf_counter(), cpu_seconds(pid)
        reply = call(port, ROUTES[0], body)
        wall.append(1e3 * (time.perf_counter() - start))
        cpu.append(1e3 * (cpu_seconds(pid) - cpu_start))
        messages.append({"role": "assistant", "content": "Yes."})
    tokens = json.loads(reply)["usage"]["prompt_tokens"]
    warm = f"{statistics.median(wall[1:]):.1f} ms warm ({statistics.median(cpu[1:]):.1f} of CPU time)"
    return f"{warm}, {wall[0]:.0f} ms cold, for {tokens:,} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/sluice")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile("w") as script:
        print(json.dumps({"raw": prose(500, 0)}), file=script, flush=True)
        command = [
            "taskset",
            "--cpu-list",
            str(max(os.sched_getaffinity(0))),
            options.program,
            "serve",
            options.model,
        ]
        command += [
            "--replay",
            script.name,
            "--port",
            "0",
            "--disable-uvicorn-access-log",
            "--disable-log-stats",
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                log: Iterable[str] = server.stderr or []
                ready = next((found for line in log if (found := re.search(r":(\d+), ready", line))), None)
                if ready is None:
                    raise SystemExit(f"the server did not start: {' '.join(command)}")
                port = int(ready[1])
                for route in ROUTES:
                    print(f"{route}, {CONNECTIONS} streams: {measure_streams(port, server.pid, route)}")
                print(f"a long conversation, to its first token: {measure_warm_turn(port, server.pid)}")
            finally:
                server.kill()


if __name__ == "__main__":
    main()
