"""One model over several processes under mpirun, against one process."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import mixed_batches
from support.disk_cache import NO_LOOKUP, drafted_before_and_after_restart
from support.families import MORE_VARIANTS
from support.mixed_batches import FLAGS, distances, within_f32_rounding
from support.server import SLUICE, Server, free_port, serve
from support.tiny import VARIANTS, write_checkpoint

# Shared memory is the only transport, which spares the search for network cards.
MPIRUN = [
    "mpirun",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "pml",
    "ob1",
    "--mca",
    "btl",
    "^openib,ofi,tcp",
]
MPIRUN += ["--allow-run-as-root"] if os.geteuid() == 0 else []
FLOAT32 = ["--dtype", "float32"]

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")


def rank_processes(launcher):
    """Their ids, by rank."""
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    rank = re.compile(rb"OMPI_COMM_WORLD_RANK=(\d+)")
    return {
        int(rank.search(Path(f"/proc/{child}/environ").read_bytes())[1]): int(child) for child in children
    }


@contextlib.contextmanager
def ranks(count, model, *flags):
    port = free_port()
    command = [
        *MPIRUN,
        "-n",
        count,
        SLUICE,
        "serve",
        model,
        "--port",
        port,
        "-tp",
        count,
        "--threads",
        1,
        *flags,
    ]
    with tempfile.TemporaryDirectory() as state, open(Path(state) / "log", "wb") as log:
        launcher = subprocess.Popen(
            map(str, command),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, "XDG_STATE_HOME": state},
        )
        server = Server(launcher, port, Path(log.name), {})
        try:
            server.wait_until_ready()
            server.ranks = rank_processes(launcher)
            yield server
            if launcher.poll() is None:
                os.kill(server.ranks[0], signal.SIGTERM)
                assert launcher.wait(60) == 0, server.log()
        finally:
            launcher.terminate()
            launcher.wait(60)
            server.close()


def layer_shares(server):
    return [float(share) for share in re.findall(r"([\d.]+)% of the layers' weights", server.log())]


def compare(count, model, *flags):
    with ranks(count, model, *FLAGS, *flags) as team, serve(model, *FLAGS, *flags, "--threads", 1) as alone:
        found = distances(team.url, alone.url)
        print(mixed_batches.summary(found), layer_shares(team))
        return found, layer_shares(team)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_checkpoint(folder, "qwen3.5")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_ranks_match_one(tmp_path, variant):
    write_checkpoint(tmp_path, variant)
    found, shares = compare(2, tmp_path, *FLOAT32)
    assert within_f32_rounding(found)
    assert len(shares) == 2 and max(shares) <= 60


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_VARIANTS)
def test_two_ranks_match_one_in_other_families(tmp_path, name):
    write_checkpoint(tmp_path, MORE_VARIANTS[name])
    assert within_f32_rounding(compare(2, tmp_path, *FLOAT32)[0])


def test_two_ranks_with_whole_experts_match_one(tmp_path):
    write_checkpoint(tmp_path, "gpt-oss")
    found, shares = compare(2, tmp_path, *FLOAT32, "--enable-expert-parallel")
    assert within_f32_rounding(found) and max(shares) <= 55


def test_three_ranks_match_one(hybrid):
    assert within_f32_rounding(compare(3, hybrid, *FLOAT32)[0])


def private_megabytes(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1024


def test_each_rank_holds_about_half_of_a_real_model(gpt2):
    request = {"prompt": "The Eiffel Tower stands in the city of", "temperature": 0, "logprobs": 0}
    with ranks(2, gpt2, *FLAGS) as team, serve(gpt2, *FLAGS) as alone:
        shared, single = (server.post("/v1/completions", **request)["choices"][0] for server in (team, alone))
        held = [private_megabytes(process) for process in team.ranks.values()]
        whole = private_megabytes(alone.process.pid)
    print(held, whole)
    assert max(held) <= 0.6 * whole
    assert shared["text"] == single["text"] and "Paris" in shared["text"]
    assert shared["logprobs"]["token_logprobs"] == pytest.approx(
        single["logprobs"]["token_logprobs"], abs=0.003
    )


def test_a_draft_model_and_the_disk_cache(hybrid, tmp_path):
    flags = [
        *FLAGS,
        "--quantization",
        "int4",
        "--kv-cache-dir",
        tmp_path,
        "--speculative-config.model",
        hybrid,
        *NO_LOOKUP,
    ]
    replies = drafted_before_and_after_restart(lambda: ranks(2, hybrid, *flags), tmp_path)
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize(
    ("rank", "fate", "is_busy", "words"),
    [
        (1, signal.SIGKILL, True, r"rank 1 .* signal 9"),
        (1, signal.SIGSTOP, True, "rank 1 has not answered for 2 s"),
        (1, signal.SIGSTOP, False, "rank 1 has not answered for 2 s"),
        (0, signal.SIGSTOP, False, "rank 0 has not answered for 2 s"),
    ],
)
def test_a_lost_rank_ends_the_server(hybrid, rank, fate, is_busy, words):
    request = {"prompt": [5], "max_tokens": 30000, "ignore_eos": True, "stream": True}
    with ranks(2, hybrid, "--distributed-timeout-seconds", 2) as team, contextlib.ExitStack() as open_streams:
        if is_busy:
            stream = open_streams.enter_context(team.http.stream("POST", "/v1/completions", json=request))
            lines = stream.iter_lines()
            assert next(lines).startswith("data:")
        os.kill(team.ranks[rank], fate)
        assert team.process.wait(60) != 0
        assert re.search(words, team.log()), team.log()


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("", "", "mpirun started 2 ranks, but the parallel sizes ask for 1"),
        ("-tp 2 --device cuda", "-tp 2 --device cuda", "ranks run on CPUs"),
        ("-tp 2 --replay script", "-tp 2 --replay script", "run it without mpirun"),
        ("-tp 2", "-tp 2 --quantization int8", "give all the same program, model, flags"),
    ],
)
def test_ranks_that_cannot_work_together(hybrid, first, second, words):
    rank = ["-n", "1", SLUICE, "serve", hybrid, "--port", "0"]
    command = [*MPIRUN, *rank, *first.split(), ":", *rank, *second.split()]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0 and words in result.stderr, result.stderr
