"""Starts each engine on a model, with the flags that suit it best."""

import contextlib
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

START_SECONDS = 600


@dataclass(frozen=True)
class Setting:
    model: Path
    threads: int
    clients: int
    context: int  # for each client


def sluice_flags(setting: Setting) -> list[object]:
    return ["serve", setting.model, "--threads", setting.threads, "--max-model-len", setting.context]


def llama_flags(setting: Setting) -> list[object]:
    threads, context = setting.threads, setting.clients * setting.context
    sizes = ["-t", threads, "-tb", threads, "-np", setting.clients, "-c", context]
    # Without the last flag, each request first saves the previous one's KV cache to RAM.
    return ["-m", setting.model, *sizes, "-fa", "on", "--cache-ram", 0]


def ik_flags(setting: Setting) -> list[object]:
    return [*llama_flags(setting), "-rtr"]


def openvino_flags(setting: Setting) -> list[object]:
    return [Path(__file__).with_name("openvino_server.py"), setting.model, "--threads", setting.threads]


FLAGS: dict[str, Callable[[Setting], list[object]]] = {
    "sluice": sluice_flags,
    "llama.cpp": llama_flags,
    "ik_llama.cpp": ik_flags,
    "OpenVINO": openvino_flags,
}


class EngineError(Exception):
    """An engine could not do a piece of work. The others go on."""


def is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@dataclass(frozen=True)
class Engine:
    name: str
    place: str  # a program, or the URL of a server that is already running

    @classmethod
    def parse(cls, text: str) -> "Engine":
        engine = cls(*text.partition("=")[::2])
        if not engine.is_url and (engine.name not in FLAGS or not Path(engine.place).is_file()):
            raise ValueError(f"{text!r} is neither NAME=URL nor NAME=PROGRAM with one of {', '.join(FLAGS)}")
        return engine

    @property
    def is_url(self) -> bool:
        return self.place.startswith(("http://", "https://"))

    @contextlib.contextmanager
    def serve(self, setting: Setting, *extra_flags: object) -> Iterator[str]:
        """Gives the engine's URL, for as long as it runs."""
        if self.is_url:
            yield self.place
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        command = [
            self.place,
            *FLAGS[self.name](setting),
            "--host",
            "127.0.0.1",
            "--port",
            port,
            *extra_flags,
        ]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen([str(part) for part in command], stdout=log, stderr=log) as process,
        ):
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_ready(url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise EngineError(f"it did not start: {log.read()[-400:]}")
                    time.sleep(0.05)
                yield url
            finally:
                process.kill()
