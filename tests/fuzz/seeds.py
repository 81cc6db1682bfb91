"""The inputs that each fuzz target starts from."""

import io
import json
import tempfile
from pathlib import Path

import gguf
import numpy
import soundfile
from PIL import Image
from safetensors.numpy import save
from support import llama_cpp, tiny
from support.apis import ROUTES, TIDES, request_body
from support.server import ROOT

SAMPLING = {"seed": 1, "stop": ["x"], "logit_bias": {"5": -1}, "top_k": 3, "stream": True}
SCHEMA = {
    "type": "object",
    "required": ["a"],
    "properties": {
        "a": {"type": "string", "minLength": 1, "pattern": "^[a-c]+$"},
        "b": {"anyOf": [{"type": "integer", "minimum": 2}, {"enum": ["x", None, 1.5]}]},
        "c": {"type": "array", "items": {"$ref": "#/$defs/d"}, "maxItems": 2},
    },
    "$defs": {"d": {"allOf": [{"additionalProperties": {"type": ["boolean", "number"]}}]}},
}


def parser():
    for file in (ROOT / "tests/chat/cases").glob("*.jsonl"):
        for number, case in enumerate(map(json.loads, file.read_text().splitlines())):
            options = 1 | 2 * (case["starts_in"] == "reasoning") | number % 32 << 3
            yield bytes([options]) + f"{case['dialect']}\n{case['raw']}".encode()


def shortened(value):
    """Most mutations of a captured request would otherwise land in its prose."""
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value]
    return value[:40] if isinstance(value, str) else value


def requests(api):
    yield request_body(api, "Hi", [TIDES]) | SAMPLING
    for file in (ROOT / "tests/e2e/cases/requests").iterdir():
        case = json.loads(file.read_text())
        if case["path"].startswith(ROUTES[api]):
            body = shortened(case["body"])
            yield body
            small = {key: value[:1] if isinstance(value, list) else value for key, value in body.items()}
            for key, value in body.items():
                if isinstance(value, list):
                    yield from (small | {key: [item]} for item in value)


def completions():
    for prompt in "a", ["a", "b"], [1, 2], [[1], [2]]:
        yield {"prompt": prompt, "echo": True, "logprobs": 2, "n": 2, "guided_choice": ["a"]} | SAMPLING


def reply():
    formats = [{"json": SCHEMA}, {"regex": "a[b-d]{2}"}, {"choice": ["a", "b"]}]
    formats += [{"grammar": 'root ::= ("a" | [b-c]+ x)*\nx ::= "\\n"{1,2} # c'}, {"grammar": 'start: "a"+'}]
    call = {"id": "1", "type": "function", "function": {"name": "t", "arguments": '{"a": "b"}'}}
    history = [{"role": "system", "content": "S"}, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "<|im_end|>"}]
    for dialect in "hermes", "qwen3_coder", "gemma4", "glm47", "pythonic", "harmony":
        body = request_body("chat", "Hi", [{**TIDES, "name": "t", "parameters": SCHEMA}]) | {"model": dialect}
        yield body | {"tool_choice": "required"}
        yield body | {"messages": history, "reasoning_effort": "low", "thinking_token_budget": 3}
        yield body | {
            "messages": [{"role": "assistant", "content": "<think>"}],
            "continue_final_message": True,
        }
        yield from (body | {"tools": [], "structured_outputs": format} for format in formats)


def uploads():
    yield b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nsound\r\n--cut--\r\n'
    turned = Image.Exif()
    turned[0x112] = 6
    for format, modes in ("PNG", "RGBA P I;16 1"), ("JPEG", "RGB L CMYK"), ("WEBP", "RGB RGBA"):
        for mode in modes.split():
            file = io.BytesIO()
            Image.linear_gradient("L").resize((9, 5)).convert(mode).save(file, format, exif=turned)
            yield file.getvalue()
    for format, kind in ("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", None), ("OGG", None), ("MP3", None):
        file = io.BytesIO()
        soundfile.write(file, numpy.sin(numpy.arange(200)).reshape(-1, 2), 8000, kind, format=format)
        yield file.getvalue()


def safetensors():
    for kind in "f4", "f2", "i4", "u1":
        yield save({"a": numpy.ones((2, 3), kind), "b": numpy.arange(4, dtype=kind)}, {"format": "pt"})


def gguf_heads():
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for variant in "llama", "qwen3.5-moe", "gemma4", "gpt-oss":
            tiny.write_checkpoint(Path(folder, variant), variant)
            extra = ["--no-mtp"] if variant.startswith("qwen3.5") else []
            jobs.append((Path(folder, variant), Path(folder, f"{variant}.gguf"), *extra))
        llama_cpp.convert(jobs)
        for _, file, *_ in jobs:
            yield file.read_bytes()[: gguf.GGUFReader(file).data_offset]


def record():
    return [bytes(60), b"0" * 64 + b".kv"]
