"""Dialects from a YAML file, and the dialects of models whose templates show little of them."""

import json

import pytest
from support import vocabularies
from support.apis import APIS, TIDES, ask, request_body
from support.probe import Probe, function
from support.replay import replay, replay_arguments
from support.server import run, serve

HARBOUR = r"""dialects:
  - name: harbour
    template_markers: [["<signal>"]]
    reasoning: {open: "<fog>", close: "</fog>"}
    call_formats:
      - syntax: tagged
        open: "<signal>"
        name_close: "\n"
        tags: {key_open: "<flag ", key_close: ">", value_close: "</flag>\n", end: "</signal>"}
      - hermes_near_miss
    stops: ["<ashore>"]
"""
RAW = "<fog>Hm.</fog>Looking.<signal>tides\n<flag harbour>007</flag>\n<flag days>2</flag>\n"
RAW += "</signal><ashore>More"


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "harbour.yaml").write_text("\ufeff" + HARBOUR, newline="\r\n")
    return tmp_path / "harbour.yaml"


def test_a_made_up_dialect_works_through_every_api(plugin):
    flags = ["--tool-parser-plugin", plugin, "--tool-call-parser", "harbour", "--reasoning-parser", "harbour"]
    with replay([RAW], *flags) as server:
        for api in APIS:
            for streamed in (False, True):
                turn = ask(server, api, request_body(api, "When?", [TIDES]), streamed)
                assert (turn.reasoning, turn.text) == ("Hm.", "Looking.")
                assert turn.calls == [("tides", {"harbour": "007", "days": 2})]


def test_a_plug_in_is_detected_before_the_built_in_dialects(plugin):
    model, *flags = replay_arguments(plugin.parent, ["a"])[:3]
    template = "{# <tool_call> <signal> #}{{ messages[0].content }}"
    with serve(model, *flags, "--reasoning-parser-plugin", plugin, "--chat-template", template) as server:
        assert "dialect harbour (detected" in server.log()


def test_round_trips_pass_for_sound_dialects_and_show_what_breaks_another(plugin):
    assert run("parse", "--tool-parser-plugin", plugin, "--round-trip").stdout == "harbour: ok\n"
    built_in = run("parse", "--round-trip")
    assert built_in.returncode == 0 and built_in.stdout.count(": ok") > 30, built_in.stdout
    parsed = run("parse", "--tool-parser-plugin", plugin, input="<fog>Hm.</fog>Yes.")
    assert json.loads(parsed.stdout) == {"reasoning": "Hm.", "content": "Yes.", "tool_calls": []}
    plugin.write_text(HARBOUR.replace('key_close: ">"', 'key_close: "="'))
    broken = run("parse", "--tool-parser-plugin", plugin, "--round-trip")
    assert broken.returncode == 1 and "harbour: FAILED\nwrote:" in broken.stdout


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("stops:", "stop:", "line 11: unknown key `stop`"),
        ("syntax: tagged", "syntax: xml", "line 6: `xml` is not one of json_object"),
        ("hermes_near_miss", "hermez", "line 10: there is no format named `hermez`"),
        (', end: "</signal>"', "", "line 6: a tagged format needs"),
        (', close: "</fog>"', "", "line 4: reasoning needs"),
        ('["<ashore>"]', '[""]', "line 11: this must not be empty"),
        ("name: harbour", "name: harmony", "reserved"),
        ("dialects:", "dialects: [", "harbour.yaml, line"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(plugin, old, new, words):
    plugin.write_text(HARBOUR.replace(old, new))
    result = run("parse", "--tool-parser-plugin", plugin, "--round-trip")
    assert result.returncode == 2 and words in result.stderr


def test_a_python_plug_in_is_told_where_to_look():
    result = run("serve", "some/model", "--tool-parser-plugin", "my_parser.py", "--dry-run")
    assert result.returncode == 2 and "docs/dialect-files.md" in result.stderr


def test_muse_glimmer_has_its_headers_dropped_and_constrained(tmp_path):
    markers = ["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"]
    thought = " to=self<|message|>Hm.<|eom|><|start|>assistant"
    call = ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n'
    call += '<atem:parameter name="n">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    tools = [function("f", {"type": "object", "properties": {"n": {"type": "integer"}}})]
    made = {"name": "f", "arguments": {"n": 2}}
    with Probe() as probe:

        def turn(raw, **fields):
            reply = probe.generate(tokens=probe("encode", text=raw), **fields)
            return *reply["summary"].values(), not reply["refused"]

        template = "{# <atem:function_calls> #}{{ messages[0].content }}"
        assert (
            probe("load", folder=vocabularies.bytes_only(tmp_path, markers), template=template)
            == "muse_glimmer"
        )
        assert turn(f"{thought} to=user<|message|>Go to=it.<|eot|>") == ("Hm.", "Go to=it.", [], True)
        twice = f"{thought}{call}<|eom|><|start|>assistant{call}<|eot|>"
        assert turn(twice, tools=tools) == ("Hm.", "", [made, made], True)
        assert turn(thought + call, tools=tools, required=True) == ("Hm.", "", [made], True)
        assert turn(call, tools=tools, required=True) == ("", "", [made], True)
        assert not turn(f"{thought} to=user<|message|>No.", tools=tools, required=True)[-1]
        assert turn(f"{thought} to=user<|message|>true", schema='{"type": "boolean"}') == (
            "Hm.",
            "true",
            [],
            True,
        )


@pytest.mark.parametrize(
    ("name", "markers", "call", "end"),
    [
        (
            "functiongemma",
            ["<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"],
            "<start_function_call>call:f{n:N,text:<escape>TEXT<escape>}<end_function_call>",
            "<start_function_response>",
        ),
        (
            "minicpm5",
            ["<function", "</function>", "<param", "</param>", "<|im_end|>"],
            '<function name="f"><param name="n">N</param>'
            '<param name="text"><![CDATA[TEXT]]></param></function>',
            "<|im_end|>",
        ),
    ],
)
def test_a_string_between_a_dialects_own_quotes_may_hold_anything(tmp_path, name, markers, call, end):
    text = 'a, b: "c" & </param> ]] <|"|>\n'
    tools = [function("f", {"properties": {"n": {"type": "integer"}, "text": {"type": "string"}}})]
    with Probe() as probe:
        template = "{# " + call + " #}{{ messages[0].content }}"
        assert probe("load", folder=vocabularies.bytes_only(tmp_path, markers), template=template) == name

        def turn(number):
            raw = call.replace("N", number, 1).replace("TEXT", text) + end
            return probe.generate(tokens=probe("encode", text=raw), tools=tools, required=True)

        reply = turn("2")
        assert not reply["refused"]
        assert reply["summary"]["tool_calls"] == [{"name": "f", "arguments": {"n": 2, "text": text}}]
        assert turn("two")["refused"]
