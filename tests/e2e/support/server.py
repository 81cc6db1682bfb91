"""Starts the built program as a user would, on a free loopback port."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import openai

ROOT = Path(__file__).resolve().parents[3]
SLUICE = Path(os.environ.get("SLUICE_PROGRAM", ROOT / "build" / "sluice"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GPT2_CHAT = [GPT2, "--chat-template", "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], Any], seconds: float = 60, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def run(
    *arguments: Any, env: Mapping[str, str] | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Runs a command of the program to its end."""
    command = [str(part) for part in (SLUICE, *arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, **options)


class Server:
    def __init__(
        self, process: subprocess.Popen[bytes], port: int, log_path: Path, client: Mapping[str, Any]
    ):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log_path
        # Loading the system's certificates for each client would take longer than starting the server.
        self.http = httpx.Client(
            **{"base_url": self.url, "timeout": 300, "trust_env": False, "verify": False, **client}
        )
        self.model: str | None = None
        self._openai: openai.OpenAI | None = None

    @property
    def openai(self) -> openai.OpenAI:
        if self._openai is None:
            self._openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        return self._openai

    def close(self) -> None:
        self.http.close()
        if self._openai is not None:
            self._openai.close()
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def is_ready(self) -> bool:
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        with contextlib.suppress(httpx.TransportError):
            return bool(self.http.get("/health").status_code == 200)
        return False

    def wait_until_ready(self, seconds: float = 600) -> None:
        wait_for(self.is_ready, seconds)
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]

    def post(self, route: str, **body: Any) -> Any:
        """The JSON reply to a request that must succeed."""
        reply = self.http.post(route, json={"model": self.model, **body})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete_together(self, bodies: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Completions whose sequences all wait before the first step. Needs --enable-control-routes.

        Even the prompts of one call arrive one by one, and a tiny model can finish one within a time slice.
        """
        sequences = sum(
            body.get("n", 1) * (len(body["prompt"]) if isinstance(body["prompt"][0], list) else 1)
            for body in bodies
        )
        self.http.post("/pause?mode=keep&clear_cache=false").raise_for_status()
        with ThreadPoolExecutor(len(bodies)) as clients:
            replies = clients.map(lambda body: self.post("/v1/completions", **body), bodies)
            try:
                wait_for(lambda: self.metric("vllm:num_requests_waiting") == sequences)
            finally:
                self.http.post("/resume").raise_for_status()
            return list(replies)

    def metric(self, name: str, label: str = "") -> float:
        """The sum of a metric over its samples, or over those that show `label`."""
        lines = self.http.get("/metrics").text.splitlines()
        samples = [line for line in lines if line.startswith((name + "{", name + " ")) and label in line]
        assert samples, f"no metric named {name}"
        return sum(float(line.split()[-1]) for line in samples)


@contextlib.contextmanager
def serve(
    model: Any,
    *flags: Any,
    env: Mapping[str, str] | None = None,
    client: Mapping[str, Any] | None = None,
    program: Path | None = None,
) -> Iterator[Server]:
    """`client` holds arguments for the httpx client, such as headers with a key."""
    port = free_port()
    with tempfile.TemporaryDirectory() as state, open(Path(state) / "log", "wb") as log:
        command = [str(part) for part in (program or SLUICE, "serve", model, "--port", port, *flags)]
        environment = {**os.environ, "XDG_STATE_HOME": state, **(env or {})}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        given = dict(client or {})
        if "base_url" in given:
            given["base_url"] = given["base_url"].format(port=port)
        server = Server(process, port, Path(log.name), given)
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.close()
