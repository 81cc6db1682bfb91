"""Servers whose model is a script, over a byte vocabulary with each core dialect's marker tokens."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.server import Server, serve
from support.templates import TEMPLATES

MODEL = "local-model"

CHATML = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
QWEN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
GEMMA = ["<turn|>", "<|turn>", "<bos>", "<eos>", "<|think|>", "<|channel>", "<channel|>", '<|"|>']
GEMMA += ["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]
HARMONY = ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>"]

PLAIN_TEMPLATE = (
    "{% if tools %}OPENtools\n{{ tools | tojson }}CLOSE{% endif %}"
    "{% for m in messages %}OPEN{{ m.role }}\n{{ m.reasoning_content or '' }}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}CLOSE{% endfor %}"
    "{% if note %}{{ note }}{% endif %}{% if add_generation_prompt %}OPENassistant\n{% endif %}"
)


@dataclass(frozen=True)
class Dialect:
    special: list[str]  # the first ends a turn, and the second opens one
    plain: list[str]
    published_template: str
    parsers: tuple[str, str]


DIALECTS = {
    "gemma4": Dialect(GEMMA, [], "gemma-4-31b-it.jinja", ("gemma4", "gemma4")),
    "harmony": Dialect(HARMONY, [], "gpt-oss.jinja", ("openai", "openai_gptoss")),
    "qwen3_coder": Dialect(CHATML, QWEN_MARKERS, "qwen3.5-4b.jinja", ("qwen3_coder", "qwen3")),
    "hermes": Dialect(CHATML, QWEN_MARKERS, "qwen3.jinja", ("hermes", "qwen3")),
}


def byte_vocabulary() -> dict[str, int]:
    """GPT-2's printable spelling of each byte, with the byte as its id."""
    kept = {*range(33, 127), *range(161, 173), *range(174, 256)}
    moved = iter(range(256, 512))
    return {chr(byte if byte in kept else next(moved)): byte for byte in range(256)}


def write_model(folder: Path, name: str, published: bool) -> None:
    dialect = DIALECTS[name]
    template = PLAIN_TEMPLATE.replace("OPEN", dialect.special[1]).replace("CLOSE", dialect.special[0])
    if published:
        template = (TEMPLATES / dialect.published_template).read_text()
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": 256 + index, "content": text, "special": text in dialect.special, **flags}
        for index, text in enumerate(dialect.special + dialect.plain)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": byte_vocabulary(), "merges": []},
    }
    config = {"eos_token": dialect.special[0], "chat_template": template}
    if "<bos>" in dialect.special:
        config["bos_token"] = "<bos>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_script(file: Path, script: Sequence[Any] | Mapping[str, str]) -> None:
    """A mapping answers a prompt that holds a key with its value."""
    if isinstance(script, Mapping):
        lines = [{"match": match, "raw": raw} for match, raw in script.items()]
    else:
        lines = [{"raw": line} if isinstance(line, str) else line for line in script]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def replay_arguments(
    folder: Path, script: Any, dialect: str = "hermes", published: bool = False
) -> list[Any]:
    """Fills `folder`, and returns MODEL and its flags. A published template needs no parser flags."""
    write_model(folder, dialect, published)
    write_script(folder / "script.jsonl", script)
    calls, reasoning = DIALECTS[dialect].parsers
    parsers = [] if published else ["--tool-call-parser", calls, "--reasoning-parser", reasoning]
    return [folder, "--replay", folder / "script.jsonl", "--served-model-name", MODEL, *parsers]


@contextlib.contextmanager
def replay(
    script: Any, *flags: Any, dialect: str = "hermes", published: bool = False, **options: Any
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = replay_arguments(Path(folder), script, dialect, published)
        with serve(*arguments, *flags, **options) as server:
            yield server


def call_text(dialect: str, name: str, arguments: dict[str, Any]) -> str:
    """A call as the model would write it. Arguments are strings and integers."""
    if dialect == "gemma4":
        shown = [f'{k}:<|"|>{v}<|"|>' if isinstance(v, str) else f"{k}:{v}" for k, v in arguments.items()]
        return f"<|tool_call>call:{name}{{{','.join(shown)}}}<tool_call|>"
    if dialect == "harmony":
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
        return f"{header}<|message|>{json.dumps(arguments)}<|call|>"
    if dialect == "qwen3_coder":
        parameters = "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thought_text(dialect: str, thought: str) -> str:
    if dialect == "gemma4":
        return f"<|channel>thought\n{thought}\n<channel|>"
    if dialect == "harmony":
        return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
    return f"<think>\n{thought}\n</think>\n\n"


def answer_text(dialect: str, answer: str) -> str:
    return f"<|channel|>final<|message|>{answer}" if dialect == "harmony" else answer
