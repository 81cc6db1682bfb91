"""tekken.json, tiktoken files, and the prompts of models that ship an encoder in place of a template."""

import base64
import itertools
import json

import pytest
import regex
from support import vocabularies
from support.probe import Probe, calling, function, said
from support.server import ROOT

WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
TOOL = function("tide", {"type": "object", "properties": {"harbour": {"type": "string"}}}, "Tide times.")
CALLS = calling(("call00001", "tide", {"harbour": "Tórshavn", "days": 2}), ("call00002", "tide", {}))
RESULTS = [
    said("tool", "noon", tool_call_id="call00001"),
    said("tool", '{"at": 1}', tool_call_id="call00002"),
]
OPENING = [said("system", "Be brief."), said("user", "When? [INST]")]


@pytest.fixture(scope="module")
def probe():
    with Probe() as running:
        yield running


def write_tekken(folder, tokens, version="v3", **change):
    config = {"pattern": WORDS, "default_vocab_size": 100 + len(tokens), "default_num_special_tokens": 100}
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(t).decode()}
        for rank, t in enumerate([*tokens, b"unused"])
    ]
    (folder / "tekken.json").write_text(
        json.dumps({"config": config | {"version": version}, "vocab": vocab} | change)
    )
    return folder


BYTES = [bytes([byte]) for byte in range(256)]


def tiktoken_pieces(word, ranks):
    """Joins the neighbours whose result has the lowest rank, until none has one."""
    pieces = [word] if word in ranks else [bytes([byte]) for byte in word]
    while joins := [
        (ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in ranks
    ]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


def test_tekken_is_tokenized_as_tiktoken_does(probe, tmp_path):
    lines = vocabularies.o200k_file().read_text().splitlines()[:3000]
    ranks = {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}
    assert probe("load", folder=write_tekken(tmp_path, list(ranks))) == "mistral"
    text = (ROOT / "tests/e2e/support/passage.txt").read_text() + " 港🚤 naïve\r\n\t\x00 unused 4567"
    pieces = [piece for word in regex.findall(WORDS, text) for piece in tiktoken_pieces(word.encode(), ranks)]
    assert probe("encode", text=text) == [1] + [100 + ranks[piece] for piece in pieces]
    assert probe("encode", text="[INST]<SPECIAL_99>") == [1, 3, 99]


SYSTEM = "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]"
OFFER = f"[AVAILABLE_TOOLS]{json.dumps([TOOL])}[/AVAILABLE_TOOLS]"
ASKED = "[INST]When? [INST][/INST]"
AS_ARRAY = '[TOOL_CALLS][{"name": "tide", "arguments": {"days": 2}, "id": "call00001"}]</s>'
WITH_ID = "[TOOL_RESULTS]call00001[TOOL_CONTENT]noon[/TOOL_RESULTS]"
WITHOUT_IDS = '[TOOL_CALLS]tide[ARGS]{"days": 2}</s>[TOOL_RESULTS]noon[/TOOL_RESULTS]'
MISTRAL_PROMPTS = {
    "v3": f"{OFFER}[INST]Be brief.\n\nWhen? [INST][/INST]{AS_ARRAY}"
    '[TOOL_RESULTS]{"content": "noon", "call_id": "call00001"}[/TOOL_RESULTS]',
    "v7": SYSTEM + OFFER + ASKED + AS_ARRAY + WITH_ID,
    "v11": SYSTEM + OFFER + ASKED + '[TOOL_CALLS]tide[CALL_ID]call00001[ARGS]{"days": 2}</s>' + WITH_ID,
    "v13": SYSTEM + OFFER + ASKED + WITHOUT_IDS,
    "v15": SYSTEM
    + OFFER
    + '[MODEL_SETTINGS]{"reasoning_effort": "high"}[/MODEL_SETTINGS]'
    + ASKED
    + WITHOUT_IDS,
}


@pytest.mark.parametrize("version", MISTRAL_PROMPTS)
def test_mistral_has_the_prompt_of_its_version(probe, tmp_path, version):
    probe("load", folder=write_tekken(tmp_path, BYTES, version))
    messages = [*OPENING, calling(("toolu_call00001", "tide", {"days": 2})), RESULTS[0]]
    prompt = probe("render", messages=messages, tools=[TOOL], effort="medium")
    assert prompt["text"] == "<s>" + MISTRAL_PROMPTS[version]
    assert prompt["tokens"].count(1) == prompt["tokens"].count(3) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"config": {"version": "v3"}}, "lacks a pattern"),
        ({"version": "v1"}, "not v3 or later"),
        ({"vocab": [{"token_bytes": "!!!!"}] * 256}, "not base64"),
        ({"vocab": [{"token_bytes": "YQ=="}] * 256}, "a token twice"),
    ],
)
def test_a_broken_tekken_is_refused_with_its_cause(probe, tmp_path, change, words):
    with pytest.raises(AssertionError, match=f"tekken.json cannot be used: .*{words}"):
        probe("load", folder=write_tekken(tmp_path, BYTES, **change))


def invoke(*parameters):
    return '<｜DSML｜invoke name="tide">\n' + "\n".join(parameters) + "\n</｜DSML｜invoke>\n"


INVOKES = (
    invoke(
        '<｜DSML｜parameter name="harbour" string="true">Tórshavn</｜DSML｜parameter>',
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>',
    )
    + invoke()
)
END = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("model_type", "after_reasoning"),
    [
        (
            "deepseek_v32",
            f"<｜DSML｜function_calls>\n{INVOKES}</｜DSML｜function_calls>{END}\n\n<function_results>\n"
            '<result>noon</result>\n<result>{"at": 1}</result>\n</function_results>\n\n<think>',
        ),
        (
            "deepseek_v4",
            f"<｜DSML｜tool_calls>\n{INVOKES}</｜DSML｜tool_calls>{END}<｜User｜><tool_result>noon</tool_result>\n\n"
            '<tool_result>{"at": 1}</tool_result><｜Assistant｜><think>',
        ),
    ],
)
def test_deepseek_has_a_prompt_with_no_template(probe, tmp_path, model_type, after_reasoning):
    vocabularies.bytes_only(tmp_path, ["<｜User｜>", "<｜Assistant｜>", END])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert probe("load", folder=tmp_path) == model_type
    plain = probe("render", messages=OPENING, effort="none")
    assert plain["text"] == "<｜begin▁of▁sentence｜>Be brief.<｜User｜>When? [INST]<｜Assistant｜></think>"
    messages = [*OPENING, CALLS | {"reasoning": "Look."}, *RESULTS[::-1]]
    loop = probe("render", messages=messages, tools=[TOOL], effort="low")
    assert json.dumps(TOOL["function"]) in loop["text"] and loop["starts_in_reasoning"]
    assert loop["text"].split("<｜Assistant｜><think>Look.</think>\n\n")[1] == after_reasoning


QWEN_ADDED = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]


def write_tiktoken(folder, model_type, name="tiktoken.model", newline="\n", **config):
    """Returns the ranks. The added tokens leave a gap of one id, as published ones do."""
    lines = vocabularies.o200k_file().read_text().splitlines()[:3000]
    (folder / name).write_text("\n".join(lines) + "\n\n", newline=newline)
    added = {3001 + at: {"content": text, "special": "|" in text} for at, text in enumerate(QWEN_ADDED)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("kimi_k2", {}, ["it's", " the", "Name", "港", "x", " ", "200", "0", ".\n"]),
        (
            "qwen4",
            {"name": "a.tiktoken", "newline": "\r\n"},
            ["it", "'s", " theName港x", " ", *"2000", ".\n"],
        ),
        ("llama", {"pretokenize_regex": r"\S+|\s"}, ["it's", " ", "theName港x", " ", "2000.", "\n"]),
    ],
)
def test_a_tiktoken_file_is_the_tokenizer(probe, tmp_path, model_type, options, words):
    ranks = write_tiktoken(tmp_path, model_type, **options)
    probe("load", folder=tmp_path)
    pieces = [piece for word in words for piece in tiktoken_pieces(word.encode(), ranks)]
    assert probe("encode", text="".join(words) + "<think>") == [*map(ranks.get, pieces), 3003]


@pytest.mark.parametrize(
    ("model_type", "config", "words"),
    [
        ("llama", {}, 'not known for the model_type "llama"'),
        ("kimi_k2", {"added_tokens_decoder": None}, "no added_tokens_decoder"),
        ("kimi_k2", {"added_tokens_decoder": {"7": {"content": "<s>"}}}, "the added token 7"),
    ],
)
def test_a_tiktoken_file_is_not_guessed_at(probe, tmp_path, model_type, config, words):
    write_tiktoken(tmp_path, model_type, **config)
    with pytest.raises(AssertionError, match=f"tiktoken.model cannot be used: .*{words}"):
        probe("load", folder=tmp_path)


def test_qwen4_has_a_prompt_with_no_template_whose_parts_are_tokenized_alone(probe, tmp_path):
    write_tiktoken(tmp_path, "qwen4_moe")
    assert probe("load", folder=tmp_path) == "qwen4"
    plain = probe("render", messages=[said("user", "\ufdd1<think>")], effort="none")
    assert plain["text"] == (
        "<|im_start|>system\nReasoning effort is set to off.<|im_end|>\n"
        "<|im_start|>user\n\ufdd1<think><|im_end|>\n<|im_start|>assistant\n<think></think>"
    )
    assert plain["tokens"].count(3003) == 1 and probe("encode", text="\ufdd1")[0] in plain["tokens"]

    messages = [OPENING[0], said("user", "\nWhen?"), CALLS | {"reasoning": " Look. "}, *RESULTS[::-1]]
    loop = probe("render", messages=messages, tools=[TOOL], effort="medium")
    parts = [
        "<|im_start|>system\nReasoning effort is set to high.",
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n",
        json.dumps(TOOL),
        "\n</tools>\n\nIf you choose to call a function, use exactly this format:\n<tool_call>\n"
        "<function={function-name}>\n<parameter={parameter-name}>\n{parameter-value}\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>\n<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n",
        "\nWhen?<|im_end|>\n<|im_start|>assistant\n<think>Look.</think><tool_call>\n<function=tide>\n"
        "<parameter=harbour>\nTórshavn\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n"
        "</tool_call><tool_call>\n<function=tide>\n</function>\n</tool_call><|im_end|>\n"
        '<|im_start|>tool\nnoon\n<|im_end|>\n<|im_start|>tool\n{"at": 1}',
        "\n<|im_end|>\n<|im_start|>assistant\n<think>",
    ]
    assert loop["text"] == "".join(parts) and loop["starts_in_reasoning"]
    alone = [token for part in parts for token in probe("encode", text=part)]
    assert loop["tokens"] == alone != probe("encode", text=loop["text"])
