"""Whatever the masks allow is a valid call, and the dialect cases hold as real token ids."""

import json

import jsonschema
import pytest
from support import vocabularies
from support.probe import Probe, calling, function, said
from support.server import ROOT
from tokenizers import Tokenizer

CASES = [
    json.loads(line)
    for path in sorted((ROOT / "tests/chat/cases").glob("dialects-*.jsonl"))
    for line in path.read_text().splitlines()
]
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Kinds that a grammar exists to prevent.
OFF_SPEC = {"off-spec-arguments", "malformed-header", "missing-closer", "near-miss-call", "not-a-call"}

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "read": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "minLength": 2, "maxLength": 9},
            "code": {"type": "string", "pattern": "^[A-Z]{2}/\\d+$"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
            "mode": {"enum": ["fast", 'it\'s "slow"', 3, None]},
            "all": {"type": "boolean"},
            "note": {"type": "string", "minLength": 1, "maxLength": 260},
        },
        "required": ["limit", "path"],
        "additionalProperties": False,
    },
    "read-more": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "tree": {"$ref": "#/$defs/node"},
            "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
            "share": {"anyOf": [{"type": "number", "minimum": -1, "maximum": 1}, {"type": "null"}]},
            "both": {
                "allOf": [
                    {"type": "object", "properties": {"a": {"const": 1.5}}, "additionalProperties": False},
                    {"required": ["a"]},
                ]
            },
        },
        "required": ["tags"],
        "$defs": {
            "node": {
                "type": "object",
                "properties": {"v": {"type": ["boolean", "null"]}, "next": {"$ref": "#/$defs/node"}},
                "required": ["v"],
                "additionalProperties": False,
            }
        },
    },
    "map": {
        "type": "object",
        "properties": {"n": {"type": "boolean"}},
        "additionalProperties": {"type": "integer"},
    },
    "wide": {
        "type": "object",
        "properties": {f"k{i}": {"type": "boolean"} for i in range(70)},
        "required": ["k69"],
    },
    "ping": {"type": "object", "properties": {}},
}


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


@pytest.mark.parametrize(
    "dialect", sorted({case["dialect"] for case in CASES} | {"apertus", "deepseek_v4", "hy_v3", "lfm2"})
)
def test_random_walks_give_valid_calls(probe, tmp_path, dialect):
    probe("load", folder=vocabularies.bytes_only(tmp_path), template=PLAIN_TEMPLATE, dialect=dialect)
    called = set()
    for name, schema in SCHEMAS.items():
        budget = 1200 if name == "read" else 400  # its note alone can be 260 characters of several bytes
        for seed in range(8):
            offered = SCHEMAS if seed == 0 else {name: schema}
            tools = [function(*entry) for entry in offered.items()]
            reply = probe.generate(
                tools=tools, required=True, switches={"enable_thinking": False}, seed=seed, max_tokens=budget
            )
            assert reply["summary"]["content"] == "", reply["raw"]
            for call in reply["summary"]["tool_calls"]:
                assert jsonschema.Draft202012Validator(offered[call["name"]]).is_valid(call["arguments"]), (
                    call,
                    reply["raw"],
                )
                called.add(call["name"])
    assert called >= set(SCHEMAS) - {"wide"}


def test_the_masks_let_every_well_formed_case_through(probe, tmp_path):
    folder = vocabularies.bytes_only(tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    refused = set()
    for case in CASES:
        probe("load", folder=folder, template=PLAIN_TEMPLATE, dialect=case["dialect"])
        reply = probe.generate(
            tools=case["tools"],
            tokens=tokenizer.encode(case["raw"]).ids,
            starts_in_reasoning=case["starts_in"] == "reasoning",
        )
        if reply["refused"] and case["kind"] not in OFF_SPEC:
            refused.add(case["id"])
    # These differ from the form that their templates write, in spacing or order.
    assert refused == {
        "hermes-identical-calls-back-to-back",
        "hermes-arguments-before-name",
        "deepseek_v32-raw-string-and-no-arguments",
        "granite-text-marker-indented",
        "internlm-arguments-key",
        "mistral-call-id-form",
    }


@pytest.mark.parametrize(
    ("dialect", "folder", "stop"),
    [("gemma4", vocabularies.gemma4, "<turn|>"), ("harmony", vocabularies.gpt_oss, "<|return|>")],
)
def test_cases_as_real_token_ids(probe, dialect, folder, stop):
    tokenizer = Tokenizer.from_file(str(folder() / "tokenizer.json"))
    probe("load", folder=folder(), template=PLAIN_TEMPLATE, dialect=dialect)
    cases = [case for case in CASES if case["dialect"] == dialect]
    assert len(cases) > 15
    for case in cases:
        tokens = tokenizer.encode(case["raw"] + (stop if case["finish"] == "stop" else "")).ids
        reply = probe.generate(
            tools=case["tools"], tokens=tokens, starts_in_reasoning=case["starts_in"] == "reasoning"
        )
        assert reply["summary"] == case["expect"], case["id"]
        if case["kind"] in (
            "well-formed",
            "nested-arguments",
            "string-fidelity",
            "parallel-calls",
            "tool-name",
        ):
            assert reply["refused"] == [], case["id"]

    # The prompt is encoded in pieces, which must not show.
    text = (ROOT / "tests/e2e/support/passage.txt").read_text().replace(". ", ".\n") * 4
    assert probe("render", messages=[said("user", text), calling()])["tokens"] == tokenizer.encode(text).ids
