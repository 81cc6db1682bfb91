"""Starts each engine on a model, with the flags that suit it best."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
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


def vllm_flags(setting: Setting) -> list[object]:
    return ["serve", setting.model, "--max-model-len", setting.context, "--max-num-seqs", setting.clients]


def vllm_environment(program: Path, setting: Setting) -> dict[str, str]:
    cores = sorted(os.sched_getaffinity(0))[: setting.threads]
    return {
        "LD_PRELOAD": str(program.absolute().parents[1] / "lib" / "libiomp5.so"),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_KVCACHE_SPACE": "3",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }


FLAGS: dict[str, Callable[[Setting], list[object]]] = {
    "sluice": sluice_flags,
    "llama.cpp": llama_flags,
    "ik_llama.cpp": ik_flags,
    "OpenVINO": openvino_flags,
    "vLLM": vllm_flags,
}
# These are faster when started for just as many clients as will come.
SIZED_BY_CLIENTS = {"llama.cpp", "ik_llama.cpp"}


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
class Server:
    url: str
    process_group: int | None = None  # None for one that was already running

    def send(self, number: signal.Signals) -> None:
        if self.process_group is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process_group, number)

    @contextlib.contextmanager
    def turn(self) -> Iterator[str]:
        """Lets it run, and stops it afterwards: an idle engine's threads may spin."""
        self.send(signal.SIGCONT)
        try:
            yield self.url
        finally:
            self.send(signal.SIGSTOP)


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

    def choose(self, copies: Sequence[Path]) -> Path | None:
        """The first of a model's copies that this engine reads."""
        if self.is_url or self.name == "sluice":
            return copies[0]
        return next((copy for copy in copies if copy.is_dir() == (self.name == "vLLM")), None)

    @contextlib.contextmanager
    def serve(self, setting: Setting, *extra_flags: object) -> Iterator[str]:
        """Gives the engine's URL, for as long as it runs."""
        with self.start(setting, *extra_flags) as server:
            yield server.url

    @contextlib.contextmanager
    def start(self, setting: Setting, *extra_flags: object) -> Iterator[Server]:
        if self.is_url:
            yield Server(self.place)
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        flags = [*FLAGS[self.name](setting), "--host", "127.0.0.1", "--port", port, *extra_flags]
        defaults = vllm_environment(Path(self.place), setting) if self.name == "vLLM" else {}
        # The engine has a process group of its own, so this script's signals do not reach it.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(
                [self.place, *map(str, flags)],
                stdout=log,
                stderr=log,
                env=defaults | dict(os.environ),
                start_new_session=True,
            ) as process,
        ):
            server = Server(f"http://127.0.0.1:{port}", process.pid)
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_ready(server.url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise EngineError(f"it did not start: {log.read()[-1000:]}")
                    time.sleep(0.05)
                yield server
            finally:
                server.send(signal.SIGKILL)
