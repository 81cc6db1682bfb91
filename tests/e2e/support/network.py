"""Hosts made of network namespaces on a bridge. Nothing in them can reach this machine's own network."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from support.server import SLUICE, Server

SUBNET = "192.0.2.0/24"
# A process that keeps its namespaces until the test closes its input.
HOLD = "echo ready && exec cat"


@dataclass
class Host:
    address: str
    enter: list[str]  # what runs a command there


class Network:
    def __init__(self, stack: contextlib.ExitStack):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.numbers = itertools.count(1)
        self.ports = itertools.count(8000)
        bridge = (
            "ip link add name br0 type bridge && ip addr add 192.0.2.254/24 dev br0 && ip link set br0 up"
        )
        self.switch = self.entering(self.hold(["unshare", "--map-root-user", "--net"], bridge), "--net")

    def hold(self, unshare: list[str], setup: str) -> int:
        command = [*unshare, "sh", "-c", f"{setup} && {HOLD}"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.stack.enter_context(process)
        assert process.stdout.readline() == b"ready\n"
        return process.pid

    def entering(self, pid: int, *kinds: str) -> list[str]:
        return ["nsenter", "--target", str(pid), "--preserve-credentials", "--user", *kinds]

    def add_host(self) -> Host:
        number = next(self.numbers)
        # UCX finds its network devices in sysfs, and Open MPI tells hosts apart by their names.
        setup = f"mount -t sysfs sysfs /sys && hostname host{number} && ip link set lo up"
        pid = self.hold([*self.switch, "unshare", "--net", "--mount", "--uts"], setup)
        host = Host(f"192.0.2.{number}", self.entering(pid, "--net", "--mount", "--uts"))
        cable = f"ip link add name port{number} type veth peer name eth0 netns {pid}"
        subprocess.run(
            [*self.switch, "sh", "-c", f"{cable} && ip link set port{number} master br0 up"], check=True
        )
        card = f"ip addr add {host.address}/24 dev eth0 && ip link set eth0 up"
        subprocess.run([*host.enter, "sh", "-c", card], check=True)
        return host

    def run(self, enter: list[str], *command: Any, log: Path, env: Mapping[str, str] | None = None):
        """Starts a process that is killed at the end."""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "HOME": str(log.parent), **(env or {})}
        with log.open("ab") as output:
            process = subprocess.Popen(
                map(str, [*enter, *command]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def start_http(self, host: Host, *command: Any, env: Mapping[str, str] | None = None) -> Server:
        """Adds --host and --port to the command. The test reaches it through a Unix socket."""
        port = next(self.ports)
        folder = self.folder / str(port)
        folder.mkdir()
        log, door = folder / "log", folder / "socket"
        environment = {"XDG_STATE_HOME": str(folder), **(env or {})}
        process = self.run(
            host.enter, *command, "--host", host.address, "--port", port, log=log, env=environment
        )
        relay = ["socat", f"UNIX-LISTEN:{door},fork,backlog=64", f"TCP:{host.address}:{port},nodelay"]
        self.run(self.switch, *relay, log=folder / "relay")
        url = f"http://{host.address}:{port}"
        transport = httpx.HTTPTransport(uds=str(door), verify=False)
        server = Server(process, port, log, {"base_url": url, "transport": transport})
        server.url = url
        self.stack.callback(server.http.close)
        return server

    def serve(self, host: Host, model: Any, *flags: Any, env: Mapping[str, str] | None = None) -> Server:
        server = self.start_http(host, SLUICE, "serve", model, *flags, env=env)
        server.wait_until_ready()
        return server


@contextlib.contextmanager
def private_network() -> Iterator[Network]:
    with contextlib.ExitStack() as stack:
        yield Network(stack)
