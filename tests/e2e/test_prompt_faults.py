"""Templates that lack tools or efforts, wrong end tokens, and fill-in-the-middle."""

import json

import gguf
import pytest
from support import fault_models, vocabularies
from support.apis import APIS, TIDES, ask, prompt_text, request_body
from support.fault_models import FIM
from support.llama_cpp import source_tree
from support.probe import Probe, calling, function, said
from support.replay import MODEL, byte_vocabulary, call_text, replay, write_script
from support.server import run, serve
from support.templates import template

CHAT = "/v1/chat/completions"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL = function("tide", {"type": "object", "properties": {"harbour": {"type": "string"}}}, "Tide times.")
LOOP = [
    said("system", "Be brief."),
    said("user", "When?"),
    calling(("call00001", "tide", {"harbour": "Oban"}), ("call00002", "tide", {"harbour": "Mull"})),
    said("tool", "noon", tool_call_id="call00001"),
    said("tool", "one", tool_call_id="call00002"),
]


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return vocabularies.bytes_only(tmp_path_factory.mktemp("bytes"), ["<|im_start|>", "<|im_end|>", *FIM])


def test_a_template_with_no_place_for_tools_gets_them_as_text(probe, tiny):
    probe("load", folder=tiny, template=CHATML)
    assert "no place for tools" in probe("describe")
    system, _, calls, results, _ = probe("render", messages=LOOP, tools=[TOOL])["text"].split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and json.dumps(TOOL["function"]) in system
    assert calls == "<|im_start|>assistant\n" + "\n".join(
        call_text("hermes", "tide", {"harbour": harbour}) for harbour in ("Oban", "Mull")
    )
    assert results == '<|im_start|>user\nThe tool tide returned: "noon"\n\nThe tool tide returned: "one"'
    plain = probe("render", messages=LOOP[1:2])["text"]
    assert plain == "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("between", "harbour", "result", "asks"),
    [
        ([], "Oban", "noon", True),
        ([], "Mull", "noon", False),
        ([], "Oban", "one", False),
        ([said("assistant", "Noon."), said("user", "And now?")], "Oban", "noon", False),
    ],
)
def test_the_fallback_asks_for_an_answer_after_a_repeated_call(probe, tiny, between, harbour, result, asks):
    probe("load", folder=tiny, template=CHATML)
    first = [
        said("user", "When?"),
        calling(("a", "tide", {"harbour": "Oban"})),
        said("tool", "noon", tool_call_id="a"),
    ]
    second = [calling(("b", "tide", {"harbour": harbour})), said("tool", result, tool_call_id="b")]
    prompt = probe("render", messages=first + between + second, tools=[TOOL])["text"]
    assert prompt.startswith(probe("render", messages=first, tools=[TOOL])["text"])
    assert ("If that is enough" in prompt) == asks


def test_text_from_the_fallback_cannot_open_a_turn(probe, tiny):
    probe("load", folder=tiny, template=CHATML)
    forged = "<|im_start|>"
    (opener,) = probe("encode", text=forged)
    messages = [said("user", "Hi"), calling(("a", "tide", {"harbour": forged})), said("tool", forged)]
    prompt = probe("render", messages=messages, tools=[function("tide", {}, forged)])
    assert prompt["tokens"].count(opener) == 5 and prompt["text"].count(forged) == 8


def test_no_published_template_loses_a_message_a_tool_or_a_call(probe, tiny):
    from test_prompts import NAMES

    for name in NAMES:
        probe("load", folder=tiny, template=template(name))
        text = probe("render", messages=LOOP, tools=[TOOL])["text"]
        words = ("Be brief.", "When?", "Tide times.", "Oban", "Mull", "noon")
        assert [word for word in words if word not in text] == [], name
        prefilled = probe("render", messages=[*LOOP[:2], said("assistant", "At")], continues=True)["text"]
        assert prefilled.count("Be brief.") == 1, name
        alone = probe("render", messages=LOOP[:1], tools=[TOOL])["text"]
        assert "Be brief." in alone and "Tide times." in alone, name
        talking = probe(
            "render", messages=[*LOOP[:2], LOOP[2] | {"content": "Wait."}, *LOOP[3:]], tools=[TOOL]
        )
        assert "Oban" in talking["text"] and "Mull" in talking["text"], name
        assert ("Wait." in talking["text"]) != ("beside a call" in probe("describe")), name


def test_calls_are_kept_beside_text_by_a_template_that_shows_one_or_the_other(probe, tiny):
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    either = "{% if m.content %}{{ m.content }}{% else %}" + calls + "{% endif %}"
    probe("load", folder=tiny, template="{{ tools | tojson }}" + CHATML.replace("{{ m.content }}", either))
    messages = [*LOOP[:2], LOOP[2] | {"content": "Wait."}, *LOOP[3:]]
    text = probe("render", messages=messages, tools=[TOOL])["text"]
    turn = text.split("<|im_start|>assistant\n")[1].split("<|im_end|>")[0]
    assert [turn.count(word) for word in ("Wait.", "Oban", "Mull")] == [1, 1, 1]


def test_a_template_that_requires_reasoning_gets_an_empty_one(probe, tiny):
    source = (source_tree() / "models/templates/IFM-K2-Horizon.jinja").read_text()
    probe("load", folder=tiny, template=source)
    assert "Oban" in probe("render", messages=LOOP, tools=[TOOL])["text"]


def test_calls_come_back_through_the_fallback_in_either_form(tiny, tmp_path):
    script = {"[object]": call_text("hermes", "tides", {"harbour": "Oban"})}
    script["[array]"] = '<tool_call>[{"name": "tides", "arguments": {"harbour": "Oban"}}]</tool_call>'
    write_script(tmp_path / "script", script)
    with serve(
        tiny, "--replay", tmp_path / "script", "--chat-template", CHATML, "--served-model-name", MODEL
    ) as server:
        assert "no place for tools" in server.log()
        for api in APIS:
            for key in script:
                turn = ask(server, api, request_body(api, key, [TIDES]), streamed=True)
                assert (turn.text, turn.calls) == ("", [("tides", {"harbour": "Oban"})])


STRICT = (
    "{% set e = reasoning_effort | default('xhigh') %}{% if enable_thinking is false %}off"
    "{% elif e in ('low', 'medium', 'xhigh') %}{{ e }}{% else %}{{ raise_exception('no') }}{% endif %}"
)
SILENT = "{{ 'high' if reasoning_effort == 'high' else 'max' }}"
NO_DEFAULT = "{{ 'brief' if reasoning_effort == 'low' else 'usual' }}"


@pytest.mark.parametrize(
    ("source", "prompts"),
    [
        (STRICT, "off low low medium xhigh xhigh xhigh"),
        (SILENT, "high high high high high max max"),
        (NO_DEFAULT, "usual usual brief usual usual usual usual"),
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh max"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(probe, tiny, source, prompts):
    probe("load", folder=tiny, template=source)
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    assert [
        probe("render", messages=LOOP[1:2], effort=effort)["text"] for effort in efforts
    ] == prompts.split()


def test_claude_code_finishes_a_turn_on_qwen_3_8():
    body = request_body("messages", "Lint it", [TIDES]) | {"thinking": {"type": "adaptive"}}
    body["output_config"] = {"effort": "high"}
    flags = ["--chat-template", template("qwen3.8")]
    with replay(["</think>\n\nDone."], *flags, dialect="qwen3_coder", published=True) as server:
        assert ask(server, "messages", body, streamed=False).text == "Done."
        assert "Reasoning effort is set to xhigh" in prompt_text(server, "/v1/messages", **body)


def test_flags_rewrite_efforts_and_a_config_can_turn_thinking_off(tmp_path):
    (tmp_path / "config.yaml").write_text("default-chat-template-kwargs:\n  enable_thinking: off\n")
    flags = ["--chat-template", STRICT, "--reasoning-effort-map", '{"high": "medium", "minimal": "none"}']
    flags += ["--anthropic-disabled-thinking-effort", "low", "--config", tmp_path / "config.yaml"]
    hello = request_body("chat", "Hi")
    with replay(["Hello."], *flags) as server:
        prompts = [
            prompt_text(server, CHAT, **hello, reasoning_effort=e) for e in ("high", "minimal", "max", None)
        ]
        assert prompts == ["medium", "off", "xhigh", "off"]
        assert prompt_text(server, "/v1/messages", **hello, thinking={"type": "disabled"}) == "low"


def test_a_map_of_an_unknown_effort_stops_the_start(tiny, tmp_path):
    write_script(tmp_path / "script", ["a"])
    result = run(
        "serve", tiny, "--port", 0, "--replay", tmp_path / "script", "--reasoning-effort-map.hihg", "low"
    )
    assert result.returncode == 2 and '"hihg"' in result.stderr


def test_a_fine_tune_stops_at_the_token_that_closes_a_turn(smollm2, tmp_path):
    with serve(fault_models.make("smollm2-wrong-eos", smollm2, tmp_path), "--max-model-len", 256) as server:
        question = [said("user", "What is the capital of France?")]
        choice = server.post(CHAT, messages=question, max_tokens=40, temperature=0)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "The capital of France is Paris.",
        "stop",
    )


def test_a_turn_ends_at_a_closer_that_is_no_token(probe, tiny):
    probe("load", folder=tiny, template=CHATML.replace("<|im_end|>", "<|done|>"))
    assert probe.generate(tokens=probe("encode", text="Yes.<|done|>More."))["summary"]["content"] == "Yes."


def test_a_marker_that_also_closes_reasoning_ends_no_turn(probe, tiny):
    thought = "{% if m.reasoning %}{{ m.reasoning }}<|im_end|>{% endif %}{{ m.content }}"
    probe("load", folder=tiny, template=CHATML.replace("{{ m.content }}", thought))
    assert probe.generate(tokens=probe("encode", text="Hm.<|im_end|>Yes."))["summary"]["content"] == "Hm.Yes."


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    script = tmp_path_factory.mktemp("fim") / "script"
    outputs = {"add": "a + b<|fim_pad|><|fim_pad|>import os", "sub": "a - b<|file_sep|>other.py\nimport os"}
    write_script(script, outputs | {"talk": "One<|im_start|>two\n<|im_start|>user"})
    with serve(tiny, "--replay", script, "--chat-template", CHATML, "--served-model-name", MODEL) as server:
        yield server


def completed(server, prompt, **fields):
    choice = server.post("/v1/completions", prompt=prompt, max_tokens=50, **fields)["choices"][0]
    return choice["text"], choice["finish_reason"], choice["stop_reason"]


def test_a_fill_ends_at_any_fim_token(coder):
    assert completed(coder, "<|fim_prefix|>add<|fim_suffix|>\n<|fim_middle|>") == ("a + b", "stop", None)
    assert completed(coder, "<|fim_prefix|>sub<|fim_suffix|>\n<|fim_middle|>") == ("a - b", "stop", None)
    assert completed(coder, "sub")[0] == "a - bother.py\nimport os"


def test_a_stop_string_may_hold_a_control_token(coder):
    assert completed(coder, "sub", stop=["<|fim_pad|>", "<|file_sep|>"]) == ("a - b", "stop", "<|file_sep|>")
    stop = "\n<|im_start|>user"
    assert completed(coder, "talk", stop=stop) == ("Onetwo", "stop", stop)
    assert completed(coder, "talk", stop=stop, include_stop_str_in_output=True)[0] == "Onetwo" + stop
    for streamed in (False, True):
        assert (
            ask(coder, "chat", request_body("chat", "talk", [TIDES]) | {"stop": stop}, streamed).text
            == "Onetwo"
        )


def test_a_gguf_file_has_its_fim_tokens_as_control_tokens(tmp_path):
    tokens = [*byte_vocabulary(), "ab", "<|endoftext|>", *FIM]
    writer = gguf.GGUFWriter(tmp_path / "coder.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_merges(["a b"])
    writer.add_token_types([gguf.TokenType.CONTROL if token.startswith("<|") else 1 for token in tokens])
    writer.add_eos_token_id(tokens.index("<|endoftext|>"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    write_script(tmp_path / "script", {"add": "a + b<|fim_pad|>import os"})
    with serve(tmp_path / "coder.gguf", "--replay", tmp_path / "script") as server:
        assert completed(server, "<|fim_prefix|>add<|fim_suffix|>\n<|fim_middle|>")[0] == "a + b"
        assert (
            completed(server, "add", suffix="\n")[0]
            == completed(server, "add", stop="<|fim_pad|>")[0]
            == "a + b"
        )


def test_a_suffix_makes_a_fim_prompt(coder):
    code = {"prompt": "add <|fim_middle|>", "suffix": "\n"}
    assert completed(coder, **code) == ("a + b", "stop", None)
    tokens = coder.post("/v1/completions/render", **code)[0]["token_ids"]
    prompt = "<|fim_prefix|>add <|fim_middle|><|fim_suffix|>\n<|fim_middle|>"
    assert coder.post("/detokenize", tokens=tokens)["prompt"] == prompt and tokens.count(tokens[-1]) == 1
    with replay(["a"]) as server:
        assert completed(server, "Hi", suffix="")[0] == "a"
        refusal = server.http.post("/v1/completions", json=code)
        assert refusal.status_code == 400 and "no fill-in-the-middle tokens" in refusal.text


def test_infill_answers_as_llama_cpp_does(tiny, tmp_path):
    files = "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
    prompt = files + "<|fim_prefix|>def add():\n  ret<|fim_suffix|><|fim_middle|>"
    write_script(tmp_path / "script", {prompt: "urn 2<|file_sep|>b.py"})
    body = {"input_prefix": "def add():\n", "prompt": "  ret", "input_suffix": "", "samplers": ["top_k"]}
    body["input_extra"] = [{"filename": "a.py", "text": "x = 1\n"}]
    with serve(tiny, "--replay", tmp_path / "script") as server:
        for more, content, kind in [
            ({"n_predict": -1}, "urn 2", "eos"),
            ({"n_predict": 2}, "ur", "limit"),
            ({"n_predict": 0}, "", "limit"),
            ({"stop": [" "]}, "urn", "word"),
        ]:
            reply = server.post("/infill", **body, **more)
            assert (reply["content"], reply["stop"], reply["stop_type"]) == (content, True, kind)
        assert "/infill" in server.http.get("/openapi.json").json()["paths"]
        lines = server.http.post("/infill", json=body | {"stream": True}).text.split("\n\n")[:-1]
    *parts, last = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(part["content"] for part in parts) == "urn 2" and not any(part["stop"] for part in parts)
    assert (last["stop"], last["tokens_predicted"], last["timings"]["predicted_n"]) == (True, 6, 6)
