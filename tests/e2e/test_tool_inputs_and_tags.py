"""A custom tool's grammar and structural tags: the masks allow what fits them, and nothing else."""

import json
import re

import pytest
from support import vocabularies
from support.probe import Probe, function
from support.replay import call_text
from tokenizers import Tokenizer

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}{{ tools }}"
TOOLS = [
    function("edit", {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})
]
DIALECTS = ["hermes", "harmony", "qwen3_coder", "gemma4"]

PATCH = r"""
start: "== open" LF change+ "== close" LF?  // as a coding agent's patch tool has it
change: "file " name LF line*
      | "drop " name LF
name: /.+/
?line: ("+" | "-") /(.*)/ LF -> line
%import common.LF
"""
SUMS = r"""
start: sum
sum: term ["+" sum]
term: NUMBER | "(" sum ")" | "\"" "a".."c"~1..2 "\""
%import common.INT -> NUMBER
%ignore " "
"""
# Each grammar has a regex for all that it allows (or a little more), texts that fit, and texts that do not.
GRAMMARS = {
    "patch": (
        {"input_lark": PATCH},
        r"== open\n(file .+\n([+-].*\n)*|drop .+\n)+== close\n?",
        ['== open\nfile a "b".py\n+\tx = "\\n" <b>\n-\ndrop c\n== close'],
        ["== open\n== close", "== open\nfile a\nx\n== close", "== open\nfile a\n"],
    ),
    "recursive": ({"input_lark": SUMS}, r'[0-9+() "a-c]+', ['(1 + (22+"ab")) + 3'], ["(1", "1 2", '"abc"']),
    "regex": (
        {"input_regex": r'^[^\sa-z]{1,3}[\n\t]"\w\\$'},
        r'[^\sa-z]{1,3}[\n\t]"\w\\',
        ['"\\A\n"b\\'],
        ['a\n"b\\', 'A "b\\'],
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vocabularies.bytes_only(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


def tokens_of(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_custom_tools_input_follows_its_grammar(probe, folder, dialect, name):
    grammar, pattern, fitting, others = GRAMMARS[name]
    probe("load", folder=folder, template=TEMPLATE, dialect=dialect)
    for text in fitting + others:
        raw = call_text(dialect, "edit", {"input": text})
        reply = probe.generate(tools=TOOLS, tokens=tokens_of(folder, raw), **grammar)
        assert (reply["refused"] == []) == (text in fitting), (text, reply["refused"])
        if text in fitting:
            assert reply["summary"]["tool_calls"][0]["arguments"] == {"input": text}
    # A random walk seldom ends a line that has no bound.
    grammar = {key: text.replace(".+", ".{1,2}").replace(".*", ".{0,2}") for key, text in grammar.items()}
    settings = {"required": True, "switches": {"enable_thinking": False}, "max_tokens": 300}
    replies = [probe.generate(tools=TOOLS, seed=seed, **settings, **grammar) for seed in range(6)]
    inputs = [call["arguments"]["input"] for reply in replies for call in reply["summary"]["tool_calls"]]
    assert inputs and all(re.fullmatch(pattern, text) for text in inputs), inputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "vocabulary"), [("gemma4", vocabularies.gemma4), ("harmony", vocabularies.gpt_oss)]
)
def test_a_patch_is_held_to_its_grammar_in_real_tokens(probe, dialect, vocabulary):
    probe("load", folder=vocabulary(), template=TEMPLATE, dialect=dialect)
    tokenizer = Tokenizer.from_file(str(vocabulary() / "tokenizer.json"))
    code = '+def greet(name):\n+\tprint(f"<b>Grüß {name}</b>\\n")\n' * 3
    for end, fits in [("== close\n", True), ("stray\n== close", False)]:
        raw = call_text(dialect, "edit", {"input": f"== open\nfile src/a.py\n{code}{end}"})
        raw = raw.replace("\\u00fc\\u00df", "üß")
        reply = probe.generate(tools=TOOLS, tokens=tokenizer.encode(raw).ids, input_lark=PATCH)
        assert (reply["refused"] == []) == fits


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CALL = {"begin": "<call=f>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</call>"}
NOTE = {"type": "tag", "begin": "<note>", "content": {"type": "any_text"}, "end": ["</note>", "</n>"]}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<call="], "tags": [CALL]}
GOOD = '<call=f>{"n": 1}</call>'


def const(value):
    return {"type": "const_string", "value": value}


TAGS = {
    "older form": (
        {"structures": [{"begin": "<call=f>", "schema": SCHEMA, "end": "</call>"}], "triggers": ["<call="]},
        ["Text <c alone.", f"So {GOOD} and {GOOD}."],
        ["<call=g>", '<call=f>{"n": "1"}</call>', '<call=f>{"n": 1}.'],
    ),
    "exactly one": (
        {"format": TRIGGERED | {"at_least_one": True, "stop_after_first": True}},
        [GOOD],
        ["So " + GOOD, "<call=f>{}"],
    ),
    "sequence": (
        {
            "format": {
                "type": "sequence",
                "elements": [
                    {"type": "any_text", "excludes": ["!"]},
                    NOTE,
                    {"type": "or", "elements": [const("yes"), {"type": "regex", "pattern": "[0-9]+"}]},
                    {"type": "optional", "content": {"type": "grammar", "grammar": 'root ::= "." | "?"'}},
                ],
            }
        },
        ["Hm <note>a</b></n>yes.", "<note></note>42"],
        ["Hm! <note>", "<note></note>no"],
    ),
    "list": (
        {
            "format": {
                "type": "tags_with_separator",
                "tags": [CALL, NOTE],
                "separator": ", ",
                "at_least_one": True,
            }
        },
        [f"{GOOD}, <note>a</note>"],
        [GOOD + GOOD, "a"],
    ),
}


@pytest.mark.parametrize("name", TAGS)
def test_a_structural_tag_constrains_only_its_parts(probe, folder, name):
    tag, fitting, others = TAGS[name]
    probe("load", folder=folder, template=TEMPLATE, dialect="hermes")
    for text in fitting + others:
        reply = probe.generate(structural_tag=json.dumps(tag), tokens=tokens_of(folder, text))
        assert (reply["refused"] == []) == (text in fitting), (text, reply["refused"])
        if text in fitting:
            assert reply["summary"]["content"] == text
