"""Measures what ten times the size costs the server, for each part of a request that a client can make large.

    python bench/scaling.py [--program build/sluice] [--model MODEL] [--template FILE] [CASE ...]

Each figure is from a fresh server under --replay, so no model runs. Times are the server's CPU time, which
stays true when the machine is busy, and memory is the growth of its peak.
"""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from front_end import cpu_seconds, prose

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
PLAIN = "/v1/completions"
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n"
    "{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}{% endfor %}assistant:"
)


@dataclass(frozen=True)
class Case:
    size: int  # the larger of the two
    body: Callable[[int], Json]
    route: str = CHAT
    output: Callable[[int], str] = lambda size: "Yes."


def chat(content: Any = "Hi", **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def text(size: int, seed: int = 0) -> str:
    return prose(size // 4, seed)[:size]


def schema(fields: int, **more: Any) -> Json:
    properties = {f"field_{index}": {"type": "string", **more} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def references(count: int) -> Json:
    """The definition grows with them."""
    properties = {f"field_{index}": {"$ref": "#/$defs/large"} for index in range(count)}
    return {"properties": properties, "$defs": {"large": {"anyOf": [{"type": "string"}, schema(count)]}}}


def tools(count: int, parameters: Json) -> list[Json]:
    return [
        {"type": "function", "function": {"name": f"tool_{index}", "parameters": parameters}}
        for index in range(count)
    ]


def turns(count: int) -> list[Json]:
    return [{"role": ("user", "assistant")[index % 2], "content": text(40, index)} for index in range(count)]


def tool_loop(count: int) -> list[Json]:
    items: list[Json] = [{"role": "user", "content": "Hi"}]
    for index in range(count // 2):
        items.append({"type": "function_call", "call_id": f"c{index}", "name": "tool_0", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{index}", "output": text(20, index)})
    return items


def stops(count: int) -> list[str]:
    return [text(1024, index) for index in range(count)]


def long_call(size: int) -> str:
    return (
        f"<tool_call>\n{json.dumps({'name': 'tool_0', 'arguments': {'field_0': text(size)}})}\n</tool_call>"
    )


CASES = {
    "prompt bytes": Case(2_000_000, lambda size: chat(text(size))),
    "bytes of a prompt that does not fit": Case(60_000_000, lambda size: chat(text(size))),
    "bytes to /tokenize": Case(20_000_000, lambda size: {"prompt": text(size)}, "/tokenize"),
    "prompt token ids": Case(500_000, lambda size: {"prompt": [7] * size, "max_tokens": 1}, PLAIN),
    "numbers in an unknown field": Case(20_000_000, lambda size: chat(unknown=[0] * size)),
    "messages": Case(20_000, lambda size: chat(messages=turns(size - 1))),
    "parts of a message": Case(20_000, lambda size: chat([{"type": "text", "text": text(40)}] * size)),
    "calls and results": Case(
        19_000, lambda size: {"input": tool_loop(size), "store": False}, "/v1/responses"
    ),
    "tools": Case(2_000, lambda size: chat(tools=tools(size, schema(4)))),
    "parameters of a tool": Case(5_000, lambda size: chat(tools=tools(1, schema(size)))),
    "references to one definition": Case(
        2_000,
        lambda size: chat(tools=tools(1, references(size)), max_tokens=None),
        CHAT,
        lambda _: long_call(9),
    ),
    "values of an enum": Case(
        20_000, lambda size: chat(tools=tools(1, schema(1, enum=[*map(str, range(size))])))
    ),
    "fields of an output schema": Case(2_000, lambda size: chat(guided_json=schema(size))),
    "bytes of a pattern": Case(60_000, lambda size: chat(guided_regex="Yes." + text(size))),
    "choices of an output": Case(4_000, lambda size: chat(guided_choice=[text(99, i) for i in range(size)])),
    "stop strings": Case(
        250, lambda size: chat(stop=stops(size), max_tokens=None), CHAT, lambda _: text(99_000)
    ),
    "prompts": Case(
        1_000, lambda size: {"prompt": [text(999, i) for i in range(size)], "max_tokens": 1}, PLAIN
    ),
    "n": Case(1_000, lambda size: chat(n=size)),
    "n, with 250 stop strings": Case(1_000, lambda size: chat(n=size, stop=stops(250))),
    "n, with 500 tools": Case(
        1_000, lambda size: chat(n=size, tools=tools(500, schema(4)), tool_choice="required")
    ),
    "n, with a 1 MB prompt": Case(1_000, lambda size: chat(text(1_000_000), n=size)),
    "bytes of a reply": Case(1_000_000, lambda size: chat(max_tokens=None), CHAT, text),
    "bytes of a call": Case(
        1_000_000, lambda size: chat(max_tokens=None, tools=tools(1, schema(1))), CHAT, long_call
    ),
}


@contextlib.contextmanager
def serve(command: list[str], output: str) -> Iterator[tuple[int, int]]:
    """Gives the port and the process id."""
    with tempfile.NamedTemporaryFile("w") as script:
        print(json.dumps({"raw": output}), file=script, flush=True)
        with subprocess.Popen(
            [*command, "--replay", script.name], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stderr is not None
                ready = next(
                    (found for line in server.stderr if (found := re.search(r":(\d+), ready", line))), None
                )
                if ready is None:
                    raise SystemExit(f"the server did not start: {' '.join(command)}")
                yield int(ready[1]), server.pid
            finally:
                server.kill()


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def post(port: int, route: str, body: Json) -> str:
    """Gives the refusal, if there is one."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps(body, separators=(",", ":")))
        reply = connection.getresponse()
        content = reply.read()
    return "" if reply.status == 200 else f"{reply.status}: {json.loads(content)['error']['message'][:100]}"


def measure(command: list[str], case: Case, size: int) -> tuple[float, float, str]:
    with serve(command, case.output(size)) as (port, pid):
        # The first grammar builds tables of the vocabulary.
        post(port, CHAT, chat(guided_regex=".*"))
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        seconds, megabytes = cpu_seconds(pid), peak_megabytes(pid)
        refusal = post(port, case.route, case.body(size))
        return 1e3 * (cpu_seconds(pid) - seconds), peak_megabytes(pid) - megabytes, refusal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the start of a row's name")
    parser.add_argument("--program", default="build/sluice")
    parser.add_argument("--model", default="openai-community/gpt2", help="for its tokenizer")
    parser.add_argument("--template", help="a model's own chat template")
    options = parser.parse_args()
    command = [options.program, "serve", options.model, "--port", "0", "--max-model-len", "1000000"]
    command += ["--chat-template", options.template or TEMPLATE]
    command += [] if options.template else ["--tool-call-parser", "hermes"]
    print("| What grows | To | ms at a tenth | ms | MB at a tenth | MB | Refused |\n" + "| --- " * 7 + "|")
    for name, case in CASES.items():
        if not name.startswith(tuple(options.cases) or ""):
            continue
        small, large = (measure(command, case, size) for size in (case.size // 10, case.size))
        figures = " | ".join(
            f"{figure:,.0f}" for figure in (case.size, small[0], large[0], small[1], large[1])
        )
        print(f"| {name} | {figures} | {large[2]} |", flush=True)


if __name__ == "__main__":
    main()
