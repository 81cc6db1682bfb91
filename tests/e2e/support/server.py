"""Starts the built program as a user would, on a free loopback port."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai

ROOT = Path(__file__).resolve().parents[3]
SLUICE = Path(os.environ.get("SLUICE_PROGRAM", ROOT / "build" / "sluice"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, process, port, log_path):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log_path
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.model = None

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_until_ready(self, seconds=600):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self.process.poll() is None, f"the server exited:\n{self.log()}"
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").status_code == 200:
                    self.model = self.http.get("/v1/models").json()["data"][0]["id"]
                    return
            time.sleep(0.02)
        raise TimeoutError(f"the server never became ready:\n{self.log()}")

    def post(self, route, **body):
        """The JSON reply to a request that must succeed."""
        reply = self.http.post(route, json={"model": self.model, **body})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name):
        """The sum of a metric over its labels."""
        lines = self.http.get("/metrics").text.splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith((name + "{", name + " "))]
        assert values, f"no metric named {name}"
        return sum(values)


@contextlib.contextmanager
def serve(model, *flags, env=None):
    port = free_port()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command = [SLUICE, "serve", model, "--port", port, *flags]
        process = subprocess.Popen(
            [str(part) for part in command], stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        server = Server(process, port, Path(log.name))
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.http.close()
            server.openai.close()
            process.kill()
            process.wait()
