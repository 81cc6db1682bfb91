"""Real coding agents, each with an empty home, in a network that holds only loopback and the server."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.replay import replay_arguments
from support.server import SLUICE, wait_for

INSTALL = Path(os.environ.get("SLUICE_AGENTS", Path.home() / ".cache" / "sluice-dev" / "agents"))


@pytest.fixture(scope="session")
def programs():
    wanted = (Path(__file__).parent / "package.json").read_text()
    stamp = INSTALL / "installed.json"
    if not stamp.exists() or stamp.read_text() != wanted:
        INSTALL.mkdir(parents=True, exist_ok=True)
        (INSTALL / "package.json").write_text(wanted)
        subprocess.run(["npm", "install", "--no-fund", "--no-audit"], cwd=INSTALL, check=True)
        stamp.write_text(wanted)
    return INSTALL / "node_modules" / ".bin"


@contextlib.contextmanager
def isolated_server(arguments, log):
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", SLUICE, "serve", *arguments]
    with log.open("wb") as output:
        process = subprocess.Popen(["unshare", "--map-root-user", "--net", *map(str, inside)], stderr=output)
    try:
        wait_for(lambda: "ready in" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def run_agent(programs, project, tmp_path):
    """Runs `sluice launch` against a script, and returns the agent's output and the server's record."""

    def run(dialect, script, client, *arguments, model="local-model"):
        for name in ("model", "home", "tmp"):
            (tmp_path / name).mkdir()
        record, log = tmp_path / "record.jsonl", tmp_path / "server.log"
        flags = replay_arguments(tmp_path / "model", script, dialect, published=True)
        flags += ["--record", record, "--served-model-name", model, "--max-model-len", "400k"]
        flags += ["--response-store", tmp_path / "responses.db"]
        environment = {
            "HOME": str(tmp_path / "home"),
            "TMPDIR": str(tmp_path / "tmp"),
            "PATH": f"{programs}:{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        }
        with isolated_server(flags, log) as server:
            enter = ["nsenter", "--target", str(server.pid), "--user", "--net", "--preserve-credentials"]
            result = subprocess.run(
                [*enter, SLUICE, "launch", client, "--", *arguments],
                cwd=project,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=240,
            )
        assert result.returncode == 0, result.stdout + result.stderr + log.read_text()
        assert set(re.findall(r" POST \S+ (\d+) ", log.read_text())) == {"200"}, log.read_text()
        return result.stdout, [json.loads(line) for line in record.read_text().splitlines()]

    return run
