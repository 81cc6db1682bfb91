"""Abbreviated flags, YAML's scalars, and values of vLLM that stand for the nearest thing here."""

import json
import shlex

import pytest
import yaml
from support.server import run
from test_flags import CASES, refusal, resolved


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("--gpu-memory-util=0.85 -tp=2", {"gpu_memory_utilization": 0.85, "tensor_parallel_size": 2}),
        (
            "--tensor-parallel 2 --no-enable_prefix",
            {"tensor_parallel_size": 2, "enable_prefix_caching": False},
        ),
        ("--speculative.method ngram", {"speculative_config": {"method": "ngram"}}),
        ("--kv-cache-dt fp8 --thread 3", {"kv_cache_dtype": "fp8", "threads": 3}),
        (
            "--task embed --override-pooler-config '{\"a\": 1}'",
            {"convert": "embed", "pooler_config": {"a": 1}},
        ),
        ("--task score", {"runner": "pooling"}),
        (
            "--guided-decoding-disable-any-whitespace --no-guided-decoding-disable-additional-properties",
            {
                "structured_outputs_config": {
                    "disable_any_whitespace": True,
                    "disable_additional_properties": False,
                }
            },
        ),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
    ],
)
def test_a_flag_means_what_it_does_in_vllm(arguments, meant):
    settings = resolved("some/model", *shlex.split(arguments))
    assert {key: settings[key] for key in meant} == meant
    assert settings["notes"] == []


def test_an_ambiguous_prefix_lists_its_flags():
    assert "--ssl-cert-reqs, --ssl-certfile" in refusal("some/model", "--ssl-cert", "a")


@pytest.mark.slow
def test_each_flag_has_the_prefix_that_it_has_in_vllm():
    rows = [
        line.split("\t") for line in (CASES / "vllm-flags.tsv").read_text().splitlines() if line[0] != "#"
    ]
    names = [name for row in rows for name in row[0].split() if name.startswith("--")]
    for name in names:
        cut = name[:-1]
        if [other for other in names if other.startswith(cut)] == [name] and name != "--help":
            whole, short = (run("serve", "m", "--dry-run", spelling + "=1") for spelling in (name, cut))
            assert (short.stdout, short.stderr) == (whole.stdout, whole.stderr)


@pytest.mark.parametrize(
    ("flag", "value", "note"),
    [
        ("--kv-cache-dtype", "int8_per_token_head", "stores fp8"),
        ("--kv-cache-dtype", "turboquant_k8v4", "stores fp8"),
        ("--load_format", "mistral", "safetensors or GGUF files are read"),
        ("--tokenizer_mode", "mistral", "own tokenizer and chat template"),
    ],
)
def test_a_value_that_is_replaced_is_noted(flag, value, note):
    notes = resolved("some/model", flag, value, "--config_format", "mistral")["notes"]
    assert any(value in line and note in line for line in notes)


SCALARS = """off | Off | OFF | on | yes | No | true | False | y | n | oFF | ~ | null | Null | '' | 'off' | "1"
| .6 | 4. | -4. | +.5 | -.5 | 1_0.5 | 1.5e+3 | 32_768 | +7 | -7 | 0 | 010 | 08 | 0x1F | 0b101 | 0o7 | 1:30
| -1:30 | 1:30.5 | 1:60 | 1.2.3 | . | _1 | e5 | 1e | nan | inf | None | !!str 5 | !!int 5 | !!float 1.5
| [on, .5, {a: off}]"""


def test_nested_scalars_have_the_types_that_pyyaml_gives(tmp_path):
    text = "hf-overrides:\n" + "".join(
        f"  k{index}: {scalar}\n" for index, scalar in enumerate(SCALARS.split("|"))
    )
    text += "  base: &base {a: off, b: 1}\n  more: {<<: [*base, {a: 3, c: 4}], b: 2}\n"
    text += "  block: |\n    off\n"
    (tmp_path / "config.yaml").write_text(text)
    ours = resolved("m", "--config", tmp_path / "config.yaml")["hf_overrides"]
    expected = yaml.safe_load(text)["hf-overrides"]
    assert ours == expected
    assert [isinstance(value, bool) for value in ours.values()] == [
        isinstance(v, bool) for v in expected.values()
    ]


def test_a_dotted_key_and_a_number_are_typed_too_but_a_name_is_not(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "model: 1.10\nseed: 010\ndefault-chat-template-kwargs.enable_thinking: off\n"
        "hf-overrides: {rope_theta: 1e6}\n"
    )
    settings = resolved("--config", tmp_path / "config.yaml")
    assert (settings["model"], settings["seed"]) == ("1.10", 8)
    assert json.dumps(settings["default_chat_template_kwargs"]) == '{"enable_thinking": false}'
    assert settings["hf_overrides"] == {"rope_theta": 1e6}


def test_infinity_in_a_config_is_refused_with_its_line(tmp_path):
    (tmp_path / "config.yaml").write_text("model: m\nhf-overrides: {a: .inf}\n")
    assert "line 2: .inf is not a number" in refusal("--config", tmp_path / "config.yaml")
