"""Schemas as zod and pydantic write them: what the masks allow is valid, and what is valid is allowed."""

import decimal
import enum
import json
import re

import jsonschema
import pydantic
import pytest
from support import vocabularies
from support.probe import Probe, function
from support.replay import call_text, replay
from support.server import ROOT, serve
from tokenizers import Tokenizer

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
BOOLEAN = {"type": "boolean"}
SAFE_INTEGER = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def holding(value, **more):
    return {
        "type": "object",
        "properties": {"v": value},
        "required": ["v"],
        "additionalProperties": False,
        **more,
    }


def text(pattern, **more):
    return holding({"type": "string", "pattern": pattern, **more})


def record(names, values=BOOLEAN, **more):
    return holding({"type": "object", "propertyNames": names, "additionalProperties": values, **more})


def keyed(patterns, **more):
    return holding({"type": "object", "patternProperties": patterns, "additionalProperties": False, **more})


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


def from_pydantic(annotation):
    return pydantic.create_model("Reply", v=(annotation, ...)).model_json_schema()


POINT = {"type": "object", "properties": {"x": BOOLEAN}, "required": ["x"], "additionalProperties": False}
TO_POINT = {"$ref": "#/$defs/A%20point"}
TAGGED = [{**holding(TO_POINT), "properties": {"v": TO_POINT, "k": {"const": 1}}}, holding(BOOLEAN)]
SHARED = {
    "type": "object",
    "properties": {
        "a": {**TO_POINT, "description": "The first."},
        "b": {"anyOf": [{"type": "array", "items": TO_POINT, "maxItems": 2}, {"type": "null"}]},
        "c": {"anyOf": TAGGED},
    },
    "required": ["a"],
    "additionalProperties": False,
}
X = {"x": True}

# A schema for the object {"v": ...}, values that must be allowed, and values that must not.
ENFORCED = {
    "record": (record({"type": "string"}, SAFE_INTEGER), [{}, {"a": 1, "b": -2}], [{"a": True}]),
    "record-enum": (
        record({"type": "string", "enum": ["low", "high"]}, required=["low", "high"]),
        [{"low": True, "high": False}],
        [{"low": True}, {"low": True, "high": False, "mid": True}],
    ),
    "record-pattern": (record({"pattern": "^k\\d$"}), [{"k1": True, "k2": False}], [{"k": True}, {"k1": 1}]),
    "record-length": (record({"maxLength": 2}), [{"ab": True}], [{"abc": True}]),
    "dict-of-enum": (from_pydantic(dict[Level, bool]), [{"high": True}], [{"mid": True}]),
    "decimal": (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5", ".5"], ["", "-.", "1a"]),
    "email": (text(ZOD_EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a"]),
    "email-format": (text(ZOD_EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "password": (text(r"^(?=.*\d)(?=.*[A-Z])[\w-.]{3,5}$"), ["aB1", "1-Z."], ["abc", "ab1", "B1"]),
    "reserved-words": (text("^(?!if$|do)[a-z]{1,3}$"), ["i", "iff", "d", "ado"], ["if", "do", "dog"]),
    "braces": (text(r"^{[[]a\>}$"), ["{[a>}"], ["a"]),
    "choices": (text("^a$|^bc$"), ["a", "bc"], ["ab"]),
    "dead-end": (keyed({"^x$": BOOLEAN}, properties={"x": {}}, required=["x"]), [X], [{"x": 1}]),
    "live-end": (keyed({"^xy?$": BOOLEAN}, properties={"x": BOOLEAN}), [X | {"xy": False}], [{"y": True}]),
    "optional": (holding({"anyOf": [{"not": {}}, BOOLEAN]}), [True], [1]),
    "shared-definition": (
        holding(SHARED, **{"$defs": {"A point": POINT}}),
        [{"a": X, "b": [X, X], "c": {"v": True}}, {"a": X, "b": None, "c": {"v": X, "k": 1}}],
        [{"b": None}, {"a": X, "b": [X, X, X]}, {"a": {"x": 1}}],
    ),
}
# Some keyword of each cannot be enforced, and the rest still holds.
RELAXED = {
    "set": (from_pydantic(set[int]), [[1, 2]], [["a"]]),
    "bounded-decimal": (from_pydantic(pydantic.condecimal(max_digits=4, decimal_places=2)), ["12.5"], [True]),
    "plain-decimal": (from_pydantic(decimal.Decimal), ["12.5"], [True]),
    "not": (holding({"type": "string", "not": {"const": "b"}}), ["a"], [1]),
    "look-behind": (text(r"^\b[ab]+(?<!b)$"), ["ba"], ["c"]),
    "back-reference": (text(r"^(a|b)-\1$"), ["a-a"], ["c-c"]),
    "inner-anchor": (text(r"^(a$|b)c?"), ["a"], [1]),
    "overlap": (keyed({"^a": BOOLEAN, "b$": BOOLEAN}), [{"ab": True}], [{"ab": 1}]),
    "outside-reference": (holding({"type": "array", "items": {"$ref": "other.json"}}), [[1]], [1]),
}
TAKES_ANY_STRING = ["not", "inner-anchor", "bounded-decimal", "plain-decimal"]
PLACES = ["format", "hermes", "qwen3_coder", "gemma4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vocabularies.bytes_only(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written(place, value):
    if place == "format":
        return json.dumps({"v": value})
    if place == "gemma4":
        return f"<|tool_call>call:f{in_gemma({'v': value})}<tool_call|>"
    is_raw = place == "hermes" or isinstance(value, str)
    return call_text(place, "f", {"v": value if is_raw else json.dumps(value)})


def request(place, schema):
    if place == "format":
        return {"schema": json.dumps(schema)}
    return {"tools": [function("f", schema)], "required": True, "strict": True}


@pytest.mark.parametrize("place", PLACES)
def test_valid_values_are_allowed_and_others_are_not(probe, folder, place):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    probe("load", folder=folder, template=TEMPLATE, dialect="" if place == "format" else place)
    wrong = []
    for name, (schema, good, bad) in (ENFORCED | RELAXED).items():
        # Between tags, any value is also a string.
        for value in good + [v for v in bad if place != "qwen3_coder" or name not in TAKES_ANY_STRING]:
            reply = probe.generate(
                tokens=tokenizer.encode(written(place, value)).ids, **request(place, schema)
            )
            if (not reply["refused"]) != any(value is each for each in good):
                wrong.append((name, value))
    assert wrong == []


@pytest.mark.parametrize("place", [PLACES[0], *(pytest.param(p, marks=pytest.mark.slow) for p in PLACES[1:])])
def test_random_walks_end_in_valid_values(probe, folder, place):
    probe("load", folder=folder, template=TEMPLATE, dialect="" if place == "format" else place)
    ended = set()
    for name, (schema, _, _) in ENFORCED.items():
        for seed in range(4 if name != "password" else 0):  # Python cannot read that pattern
            reply = probe.generate(
                seed=seed, max_tokens=500, switches={"enable_thinking": False}, **request(place, schema)
            )
            values = [call["arguments"] for call in reply["summary"]["tool_calls"]]
            if place == "format" and re.search(r"\}\s*(</s>)?$", reply["raw"]) and len(reply["raw"]) < 400:
                values = [json.loads(reply["summary"]["content"])]
            for value in values:
                assert jsonschema.Draft202012Validator(schema).is_valid(value), (name, reply["raw"])
                ended.add(name)
    assert len(ended) >= len(ENFORCED) - 4


def test_a_definition_that_many_arguments_share_counts_once_towards_the_limits(probe, folder):
    big = {
        "type": "object",
        "properties": {f"field{index}": {"enum": [f"a{index}", index]} for index in range(300)},
    }
    properties = {
        f"p{index}": {
            "type": "object",
            "description": str(index),
            "properties": {f"k{index}": {"$ref": "#/$defs/Big"}},
        }
        for index in range(300)
    }
    schema = holding({"type": "object", "properties": properties}, **{"$defs": {"Big": big}})
    flat = {"type": "object", "properties": properties, "$defs": {"Big": big}}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    probe("load", folder=folder, template=TEMPLATE, dialect="hermes")
    for number in (7, 8):
        value = {"p299": {"k299": {"field7": number}}}
        for tool, arguments in ((flat, value), (schema, {"v": value})):
            tokens = tokenizer.encode(call_text("hermes", "f", arguments)).ids
            assert bool(probe.generate(tokens=tokens, **request("hermes", tool))["refused"]) == (number == 8)


def test_what_is_relaxed_is_logged_once_and_what_is_wrong_is_named():
    def ask(schema):
        body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"json": schema}}
        return server.http.post("/v1/chat/completions", json={"model": server.model, **body})

    with replay(['{"v": [1]}']) as server:
        for annotation in (set[int], set[float]):
            assert ask(from_pydantic(annotation)).status_code == 200
        assert server.log().count("not enforced in full: uniqueItems") == 1
        for schema, words in [
            (text("(a"), "pattern"),
            (holding({"type": "text"}), "type"),
            (text("a", minLength=-1), "minLength"),
        ]:
            reply = ask(schema)
            assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_real_model_answers_within_the_schemas_that_were_refused(smollm2):
    lines = (ROOT / "tests/e2e/cases/faults.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["id"].startswith("schema-")]
    compact = next(case["serve"][1:] for case in cases if case["id"] == "schema-disable-any-whitespace")
    with serve(smollm2, "--max-model-len", 512, *compact) as server:
        for case in cases:
            choice = server.post(case["path"], **case["body"])["choices"][0]
            if "response_format" not in case["body"]:
                continue
            content = choice["message"]["content"]
            assert content.startswith("{") and not re.search(r'\n|\t|": ', content), case["id"]
            if choice["finish_reason"] == "stop" or not re.search("lookahead|record$", case["id"]):
                jsonschema.validate(
                    json.loads(content), case["body"]["response_format"]["json_schema"]["schema"]
                )
