"""Measures sluice beside other engines, all through their HTTP APIs and on the same files.

    python bench/compare.py --out results \\
        --peer llama.cpp=bin/llama-server --peer vLLM=venv/bin/vllm --peer other=http://127.0.0.1:9000 \\
        --model q8_0.gguf prefill decode clients16 long --model bf16,bf16.gguf prefill decode

A model is a folder, a GGUF file, or the same weights as both. vLLM reads only folders, and the other peers
only GGUF files. The engines take turns, in an order that rotates, while the others are stopped. Each figure
is the median of its rounds. It writes table.md, plot.png and rates.json.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import os
import random
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import report
from engines import SIZED_BY_CLIENTS, Engine, EngineError, Server, Setting

BUILD = Path(__file__).resolve().parents[1] / "build"

Figures = dict[str, Any]  # what `sluice bench serve --json` prints


@dataclass(frozen=True)
class Reading:
    label: str
    shape: str  # a typical step, for the limit
    rate: Callable[[Figures], float]


Rows = dict[Reading, report.Row]


@dataclass(frozen=True)
class Work:
    clients: int
    prompt: int
    reply: int
    readings: tuple[Reading, ...]
    rounds: int = 3


@dataclass(frozen=True)
class Options:
    threads: int
    repeat: float
    flags: dict[str, list[str]]  # each engine's, beyond its usual ones


def name_of(model: Path) -> str:
    return model.name.removesuffix(".gguf")


def prefill(tokens: int) -> Reading:
    return Reading(
        f"prefill, {tokens:,} tokens", f"1x{tokens}", lambda run: 1000 * tokens / run["mean_ttft_ms"]
    )


def decode(label: str, depth: int) -> Reading:
    return Reading(label, f"1x1@{depth}", lambda run: 1000 / run["mean_tpot_ms"])


def clients(count: int) -> Work:
    # The median leaves out the first clients, who also wait while the others' prompts are prefilled.
    reading = Reading(
        f"decode, {count} clients", f"{count}x1@32", lambda run: 1000 * count / run["median_tpot_ms"]
    )
    return Work(count, 8, 48, (reading,))


def deep(tokens: int) -> Work:
    return Work(1, tokens, 32, (prefill(tokens), decode(f"decode at depth {tokens:,}", tokens)), rounds=1)


WORKS = {
    "prefill": Work(1, 512, 1, (prefill(512),)),
    "decode": Work(1, 16, 32, (decode("decode, one client", 32),), rounds=9),
    "clients8": clients(8),
    "clients16": clients(16),
    "deep": deep(4096),
    "long": deep(8192),
}


def load(url: str, work: Work) -> Figures:
    """Sends prompts that no cache has seen."""
    sizes = [
        "--num-prompts",
        work.clients,
        "--random-input-len",
        work.prompt,
        "--random-output-len",
        work.reply,
    ]
    command = [BUILD / "sluice", "bench", "serve", "--base-url", url, "--json", *sizes]
    command += ["--seed", random.getrandbits(31)]
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise EngineError((done.stderr + done.stdout)[-400:])
    figures: Figures = json.loads(done.stdout)
    counts = figures["total_input_tokens"], figures["total_output_tokens"]
    if counts != (work.clients * work.prompt, work.clients * work.reply):
        raise EngineError(f"it read and wrote {counts} tokens, which is other work than was asked")
    return figures


def leave_out(model: Path, name: str, error: EngineError) -> None:
    print(f"{name_of(model)}: {name} is left out, as {error}", file=sys.stderr)


@contextlib.contextmanager
def started(
    engines: list[Engine], copies: list[Path], works: list[Work], options: Options
) -> Iterator[dict[str, Server]]:
    """Each engine that can serve the model, by name. All are stopped until their turns."""
    context = max(work.prompt + work.reply for work in works) + 192
    with contextlib.ExitStack() as stack:
        servers = {}
        for engine in engines:
            if (model := engine.choose(copies)) is None:
                continue
            setting = Setting(model, options.threads, max(work.clients for work in works), context)
            try:
                server = stack.enter_context(engine.start(setting, *options.flags[engine.name]))
                with server.turn() as url:
                    load(url, Work(1, 64, 4, ()))  # so that no engine's first use of its weights is timed
                servers[engine.name] = server
            except EngineError as error:
                leave_out(model, engine.name, error)
        yield servers


def take_turns(servers: dict[str, Server], model: Path, work: Work, rounds: int, rows: Rows) -> None:
    """A shared machine's speed drifts within a minute, so turns are short and follow each other at once."""
    names = collections.deque(servers)
    for _ in range(rounds):
        for name in list(names):
            try:
                with servers[name].turn() as url:
                    figures = load(url, work)
            except EngineError as error:
                leave_out(model, name, error)
                names.remove(name)
                continue
            for reading in work.readings:
                rate = reading.rate(figures)
                rows[reading].rates.setdefault(name, []).append(rate)
                print(f"{name_of(model)}, {reading.label}: {name} {rate:.1f}", file=sys.stderr)
        names.rotate()


def raise_limits(model: Path, threads: int, rows: Rows) -> None:
    """Keeps the highest limit seen, since other users of a shared machine can only lower it."""
    command = [BUILD / "bench" / "machine_limits", model, threads, *(reading.shape for reading in rows)]
    limits = json.loads(subprocess.check_output([str(part) for part in command]))
    print(f"{name_of(model)}: {limits}", file=sys.stderr)
    for reading, row in rows.items():
        row.limit = max(row.limit, limits[reading.shape])


def compare(
    copies: list[Path], works: list[Work], engines: list[Engine], options: Options
) -> list[report.Row]:
    model = copies[0]
    rows = {reading: report.Row(name_of(model), reading.label) for work in works for reading in work.readings}
    sized = [engine for engine in engines if engine.name in SIZED_BY_CLIENTS]
    with started([engine for engine in engines if engine not in sized], copies, works, options) as lasting:
        for count in sorted({work.clients for work in works}):
            due = [work for work in works if work.clients == count]
            with started(sized, copies, due, options) as restarted:
                for work in due:
                    raise_limits(model, options.threads, rows)
                    rounds = max(1, round(work.rounds * options.repeat))
                    take_turns(lasting | restarted, model, work, rounds, rows)
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="append", nargs="+", required=True, metavar=("PATH[,PATH]", "WORK"))
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PROGRAM|URL")
    parser.add_argument("--flags", action="append", default=[], metavar="NAME=FLAGS", help="for one engine")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeat", type=float, default=1, help="multiplies the number of rounds")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        engines = [Engine.parse(text) for text in [f"{report.OURS}={BUILD / 'sluice'}", *arguments.peer]]
        plans = [
            ([Path(path) for path in paths.split(",")], [WORKS[name] for name in names or WORKS])
            for paths, *names in arguments.model
        ]
    except KeyError as unknown:
        parser.error(f"the work {unknown} is not one of {', '.join(WORKS)}")
    except ValueError as error:
        parser.error(str(error))

    for path in (path for copies, _ in plans for path in copies if not path.exists()):
        parser.error(f"--model {path} does not exist")
    names = [engine.name for engine in engines]
    # Random weights repeat themselves, so drafts would be accepted far more often than in real text.
    flags: dict[str, list[str]] = {name: [] for name in names} | {report.OURS: ["--no-speculation"]}
    for name, _, text in (entry.partition("=") for entry in arguments.flags):
        if name not in flags:
            parser.error(f"--flags names {name!r}, which is not one of {', '.join(names)}")
        flags[name] += shlex.split(text)
    options = Options(arguments.threads, arguments.repeat, flags)

    arguments.out.mkdir(parents=True, exist_ok=True)
    rows: list[report.Row] = []
    for copies, works in plans:
        rows += compare(copies, works, engines, options)
        (arguments.out / "rates.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
        (arguments.out / "table.md").write_text(report.table(rows, names))
    report.plot(rows, names, arguments.out / "plot.png")
    print(report.table(rows, names))


if __name__ == "__main__":
    main()
