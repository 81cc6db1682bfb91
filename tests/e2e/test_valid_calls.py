"""A small model at temperature 1, under templates that it never saw, still makes only valid calls."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.probe import function, said
from support.server import serve
from support.templates import TEMPLATES

SCHEMAS = {
    "get_weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
        },
        "required": ["city"],
    },
    "set_timer": {
        "type": "object",
        "properties": {
            "minutes": {"type": "integer", "minimum": 1, "maximum": 60},
            "labels": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 2},
        },
        "required": ["minutes"],
        "additionalProperties": False,
    },
}
QUESTION = said("user", "What is the weather in Oban?")
OPENERS = {
    "gemma-4-31b-it": "<|tool_call>",
    "gpt-oss": "<|channel|>commentary to=",
    "qwen3.5-2b": "<tool_call>",
    "qwen2.5-instruct": "<tool_call>",
}


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPENERS)
def test_every_finished_call_validates(smollm2, name, count):
    required = {"messages": [QUESTION], "tool_choice": "required"}
    opened = {
        "messages": [QUESTION, said("assistant", OPENERS[name])],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    common = {
        "tools": [function(*entry) for entry in SCHEMAS.items()],
        "temperature": 1,
        "max_tokens": 128,
        "parallel_tool_calls": False,
    }
    with (
        serve(smollm2, "--chat-template", TEMPLATES / f"{name}.jinja") as server,
        ThreadPoolExecutor(32) as pool,
    ):
        for request in (required, opened):
            jobs = [
                pool.submit(server.post, "/v1/chat/completions", seed=seed, **common, **request)
                for seed in range(count)
            ]
            choices = [job.result()["choices"][0] for job in jobs]
            finished = [
                choice["message"]["tool_calls"][0]["function"]
                for choice in choices
                if choice["finish_reason"] != "length"
            ]
            for call in finished:
                jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
            print(f"{name}, {request.get('tool_choice', 'auto')}: {len(finished)} of {count} finished")
            assert len(finished) >= count / 2, choices
