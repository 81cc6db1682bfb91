"""Measures sluice beside other engines, all through their HTTP APIs and on the same files.

    python bench/compare.py --out results \\
        --peer llama.cpp=bin/llama-server --peer other=http://127.0.0.1:9000 \\
        --model q8_0.gguf prefill decode clients16 long --model q4_k_m.gguf prefill decode

The engines all stay up and take turns, in an order that rotates, and each figure is the median of its
rounds. It writes table.md, plot.png and rates.json.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import report
from engines import Engine, EngineError, Setting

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


WORKS = {
    "prefill": Work(1, 512, 1, (prefill(512),)),
    "decode": Work(1, 16, 32, (decode("decode, one client", 32),), rounds=9),
    "clients8": clients(8),
    "clients16": clients(16),
    "long": Work(1, 8192, 32, (prefill(8192), decode("decode at depth 8,192", 8192)), rounds=1),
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


def leave_out(setting: Setting, name: str, error: EngineError) -> None:
    print(f"{setting.model.stem}: {name} is left out, as {error}", file=sys.stderr)


@contextlib.contextmanager
def started(engines: list[Engine], setting: Setting) -> Iterator[dict[str, str]]:
    """The URL of each engine that can serve the model, by name."""
    with contextlib.ExitStack() as servers:
        urls = {}
        for engine in engines:
            try:
                url = servers.enter_context(engine.serve(setting))
                load(url, Work(1, 64, 4, ()))  # so that no engine's first use of its weights is timed
                urls[engine.name] = url
            except EngineError as error:
                leave_out(setting, engine.name, error)
        yield urls


def take_turns(urls: dict[str, str], setting: Setting, work: Work, rounds: int, rows: Rows) -> None:
    """A shared machine's speed drifts within a minute, so turns are short and follow each other at once."""
    names = collections.deque(urls)
    for _ in range(rounds):
        for name in list(names):
            try:
                figures = load(urls[name], work)
            except EngineError as error:
                leave_out(setting, name, error)
                names.remove(name)
                continue
            for reading in work.readings:
                rate = reading.rate(figures)
                rows[reading].rates.setdefault(name, []).append(rate)
                print(f"{setting.model.stem}, {reading.label}: {name} {rate:.1f}", file=sys.stderr)
        names.rotate()


def raise_limits(model: Path, threads: int, rows: Rows) -> None:
    """Keeps the highest limit seen, since other users of a shared machine can only lower it."""
    command = [BUILD / "bench" / "machine_limits", model, threads, *(reading.shape for reading in rows)]
    limits = json.loads(subprocess.check_output([str(part) for part in command]))
    print(f"{model.stem}: {limits}", file=sys.stderr)
    for reading, row in rows.items():
        row.limit = max(row.limit, limits[reading.shape])


def compare(
    model: Path, works: list[Work], engines: list[Engine], threads: int, scale: float
) -> list[report.Row]:
    readings = [reading for work in works for reading in work.readings]
    rows = {reading: report.Row(model.stem, reading.label) for reading in readings}
    # Peers are faster when started for just as many clients as will come.
    for count in sorted({work.clients for work in works}):
        due = [work for work in works if work.clients == count]
        setting = Setting(model, threads, count, max(work.prompt + work.reply for work in due) + 192)
        with started(engines, setting) as urls:
            for work in due:
                raise_limits(model, threads, rows)
                take_turns(urls, setting, work, max(1, round(work.rounds * scale)), rows)
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="append", nargs="+", required=True, metavar=("FILE", "WORK"))
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PROGRAM|URL")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeat", type=float, default=1, help="multiplies the number of rounds")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        engines = [Engine.parse(text) for text in [f"{report.OURS}={BUILD / 'sluice'}", *arguments.peer]]
        plans = [(Path(file), [WORKS[name] for name in names or WORKS]) for file, *names in arguments.model]
    except KeyError as unknown:
        parser.error(f"the work {unknown} is not one of {', '.join(WORKS)}")
    except ValueError as error:
        parser.error(str(error))

    arguments.out.mkdir(parents=True, exist_ok=True)
    names = [engine.name for engine in engines]
    rows: list[report.Row] = []
    for model, works in plans:
        rows += compare(model, works, engines, arguments.threads, arguments.repeat)
        (arguments.out / "rates.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
        (arguments.out / "table.md").write_text(report.table(rows, names))
    report.plot(rows, names, arguments.out / "plot.png")
    print(report.table(rows, names))


if __name__ == "__main__":
    main()
