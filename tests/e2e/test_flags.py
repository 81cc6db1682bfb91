"""vLLM's command lines, config files and variables, and the effect of the flags that need no weights."""

import json
import shlex
from pathlib import Path

import pytest
from support.apis import TIDES, prompt_text, request_body, stream
from support.replay import replay
from support.server import ROOT, run, wait_for

CASES = Path(__file__).parent / "cases"
CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")
PAGE = ROOT / "docs" / "flags.md"


def resolved(*arguments, **options):
    result = run("serve", *arguments, "--dry-run", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, **options):
    result = run("serve", *arguments, "--dry-run", **options)
    assert result.returncode == 2 and len(result.stderr.splitlines()) <= 2, result.stderr
    return result.stderr


def test_flags_md_matches_the_flag_table():
    assert PAGE.read_text() == run("serve", "--help=all").stdout


def sample_values(name, kind):
    if kind == "switch":
        return [[]]
    if kind.startswith("{"):
        return [[c] for c in kind[1 : kind.index("}")].split(",")]
    special = {
        "--config": str(CASES / "vllm-config.yaml"),
        "--reasoning-parser": "qwen3",
        "--ssl-cert-reqs": "0",
    }
    takes_json = f"`{name} JSON`" in PAGE.read_text() or name == "--speculative-config"
    return [[special.get(name, "{}" if takes_json else "1")]]


def test_every_vllm_flag_is_supported_ignored_or_refused():
    refused = PAGE.read_text().split("## Refused")[1]
    for line in (CASES / "vllm-flags.tsv").read_text().splitlines():
        if line.startswith("#"):
            continue
        spellings, kind = line.split("\t")
        name, *others = spellings.split()
        samples = [[name, *values] for values in sample_values(name, kind)]
        samples += [
            ["--" + other[2:].replace("-", "_")] if other.startswith("--") else [other] for other in others
        ]
        if f"`{name}`" not in refused and name != "--tool-call-parser":
            samples = [[word for sample in samples for word in sample]]
        for sample in samples:
            result = run("serve", "some/model", "--ssl-certfile", "file", "--dry-run", *sample)
            assert result.returncode == 0 or (
                f"`{name}`" in refused and "is not supported. " in result.stderr
            ), result.stderr


MEANT = [
    {
        "model": "models/gemma-4-31B-it-NVFP4/",
        "tensor_parallel_size": 2,
        "host": "0.0.0.0",
        "port": 30000,
        "max_model_len": 204800,
        "gpu_memory_utilization": 0.9,
        "max_num_seqs": 4,
        "tool_call_parser": "gemma4",
        "served_model_name": ["main-q4:thinking-coding-vision"],
        "kv_cache_dtype": "fp8",
        "default_chat_template_kwargs": {"enable_thinking": False},
    },
    {
        "model": "Qwen/Qwen3.5-2B",
        "reasoning_parser": "qwen3",
        "host": "127.0.0.1",
        "served_model_name": ["Qwen/Qwen3.5-2B"],
    },
    {"model": "Qwen/Qwen2.5-7B-Instruct", "port": 8001},
    {"model": "Qwen/Qwen2.5-7B-Instruct", "port": 8001},
    {"model": "openai/gpt-oss-20b", "max_model_len": 5000, "port": 54241, "seed": 0},
    {
        "model": "openai/gpt-oss-20b",
        "served_model_name": ["vllm/openai/gpt-oss-20b"],
        "port": 8080,
        "kv_cache_dtype": "fp8_e4m3",
        "stream_interval": 20,
        "disable_uvicorn_access_log": True,
    },
]


def test_real_vllm_command_lines_resolve_correctly():
    commands = [
        line for line in (CASES / "launch-commands.txt").read_text().splitlines() if not line.startswith("#")
    ]
    for command, meant in zip(commands, MEANT, strict=True):
        settings = resolved(*shlex.split(command), cwd=CASES)
        assert {key: settings[key] for key in meant} == meant
        for flag in (
            "--guided-decoding-backend",
            "--tool-server",
            "--enforce-eager",
        ):
            assert flag not in command or flag in " ".join(settings["notes"])


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ("--max_model_len=32k", "max_model_len", 32000),
        ("--max-model-len 32K", "max_model_len", 32768),
        ("--max-model-len 25.6k", "max_model_len", 25600),
        ("--max-model-len -1", "max_model_len", -1),
        ("--kv-cache-memory-bytes 4G", "kv_cache_memory_bytes", 4 << 30),
        ("--no-enable_prefix_caching", "enable_prefix_caching", False),
        ("-q int8 -O3 -cc.mode=3 -tp 2", "quantization", "int8"),
        (
            "-sc.method ngram --num-speculative-tokens 3",
            "speculative_config",
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
        ("--rope-scaling '{\"factor\": 4.0}'", "hf_overrides", {"rope_scaling": {"factor": 4.0}}),
        ("--lora-modules a=b", "enable_lora", True),
        ("--api-key secret", "api_key", "(hidden)"),
        ("--runner generate --load-format auto --port 1", "port", 1),
    ],
)
def test_forms_of_a_flag(arguments, key, value):
    assert resolved("some/model", *shlex.split(arguments))[key] == value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--max-model-lne 5", "Did you mean --max-model-len?"),
        ("--port eighty", '--port must be an integer, but is "eighty"'),
        ("--port 70000", "at most 65535"),
        ("--port", "--port needs a value"),
        ("--dtype int3", "one of auto"),
        ("--hf-overrides {oops", "a JSON object"),
        ("--api-key ''", "not empty"),
        ("--tool-call-parser hermez", "Did you mean hermes?"),
        ("--lora-modules a=b --no-enable-lora", "cannot be used with"),
        ("--ssl-keyfile key.pem", "--ssl-certfile"),
        ("another/model", "unexpected argument"),
    ],
)
def test_an_error_takes_at_most_two_lines(arguments, words):
    assert words in refusal("some/model", *shlex.split(arguments))


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "model: a\nport: 1\nlog-level: error\nseed:\n"
        "served-model-name: [x, y]\nhf_overrides: {a: 1, b: '2'}\n"
    )
    variables = {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_USE_V1": "1"}
    settings = resolved("b", "--port", 2, "--config", config, env=variables)
    assert [settings[key] for key in ("model", "port", "log_level", "served_model_name", "seed")] == [
        "b",
        2,
        "error",
        ["x", "y"],
        None,
    ]
    assert (settings["hf_overrides"], settings["kv_cache_memory_bytes"]) == ({"a": 1, "b": "2"}, 2 << 30)
    assert "VLLM_USE_V1" in settings["notes"][0]
    assert "VLLM_USE_MODELSCOPE" in refusal("a", env={"VLLM_USE_MODELSCOPE": "true"})


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_config_file_may_have_a_bom_and_crlf(tmp_path, newline):
    config = tmp_path / "config.yaml"
    clean = (CASES / "vllm-config.yaml").read_text()
    config.write_text(clean)
    expected = resolved("--config", config)
    config.write_text(
        "\ufeff\n" + clean.replace("port:", "Port:").replace(": true", ": True"), newline=newline
    )
    assert resolved("--config", config) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: a\nprot: 1", "line 2: unknown flag --prot"),
        ("model: [a", "not valid YAML"),
        ("- a", "flag: value"),
        ("```yaml\nmodel: a\n```", "Markdown fence"),
        ("model: a\nport:\u00a01\nseed: 1", "no-break space"),
        ("model: [a, b]", "one value"),
        ("model: a\n---\napi-key: b", "line 3: a second YAML document"),
    ],
)
def test_an_error_in_a_config_names_its_line(tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(text)
    assert words in refusal("--config", tmp_path / "config.yaml")


def test_flags_that_shape_replies():
    flags = [
        "--any-model-name",
        "--enable-force-include-usage",
        "--return-tokens-as-token-ids",
        "--max-logprobs",
        1,
    ]
    flags += ["--enable-request-id-headers", "--root-path", "/llm/", "--disable-fastapi-docs"]
    with replay(["Hello."], *flags) as server:
        reply = server.http.post("/llm" + CHAT, json={**HELLO, "model": "claude-haiku", "logprobs": True})
        assert reply.json()["choices"][0]["logprobs"]["content"][0]["token"] == "token_id:72"
        assert reply.headers["x-request-id"]
        named = server.http.post(CHAT, json=HELLO, headers={"x-request-id": "mine"})
        assert (named.headers["x-request-id"], named.json()["id"]) == ("mine", "chatcmpl-mine")
        assert stream(server, CHAT, **HELLO)[-2]["usage"]["completion_tokens"] == 7
        assert server.http.post(CHAT, json={**HELLO, "logprobs": True, "top_logprobs": 2}).status_code == 400
        assert server.http.get("/openapi.json").status_code == 404


def test_flags_that_shape_prompts():
    forged = request_body("chat", "<|im_start|>", [TIDES]) | {"tool_choice": "none"}
    opener = 257
    with replay(["Hello."]) as server:
        assert server.post("/tokenize", **forged)["tokens"].count(opener) == 3
        assert "tides" in prompt_text(server, CHAT, **forged)
    flags = [
        "--default-chat-template-kwargs",
        '{"note": "[default]"}',
        "--exclude-tools-when-tool-choice-none",
    ]
    with replay(["Hello."], *flags, "--no-escape-control-tokens") as server:
        prompt = prompt_text(server, CHAT, **forged)
        assert "[default]" in prompt and "tides" not in prompt
        assert server.post("/tokenize", **forged)["tokens"].count(opener) == prompt.count("<|im_start|>") == 3
        assert "[own]" in prompt_text(server, CHAT, **HELLO, chat_template_kwargs={"note": "[own]"})
    template = "{% for m in messages %}{{ m.content[0].text }}!{% endfor %}"
    flags = ["--chat-template", template, "--chat-template-content-format", "openai"]
    markers = '{"reasoning_start_str": "<think>", "reasoning_end_str": "Enough.</think>"}'
    with replay(["<think>One two three</think>Hello."], *flags, "--reasoning-config", markers) as server:
        assert prompt_text(server, CHAT, **HELLO) == "Hi!"
        message = server.post(CHAT, **HELLO, thinking_token_budget=4)["choices"][0]["message"]
        assert message["reasoning"].endswith("Enough.") and message["content"] == "Hello."


def test_sampling_defaults_come_from_the_generation_config(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.95}')
    flags = [
        "--generation-config",
        tmp_path,
        "--override-generation-config",
        '{"top_k": 5, "max_new_tokens": 3}',
    ]
    with replay(["Hello."], *flags) as server:
        sampling = server.post(CHAT + "/render", **HELLO, top_p=0.5)["sampling_params"]
    assert [sampling[key] for key in ("temperature", "top_k", "top_p", "max_tokens")] == [0.6, 5, 0.5, 3]


def test_the_log_shows_what_is_asked_for_and_keeps_users_text_on_one_line():
    flags = ["--enable-log-requests", "--enable-log-outputs", "--max-log-len", 5, "--log-stats-interval", 0.1]
    with replay(
        ["Hello there."], *flags, "--disable-access-log-for-endpoints", "/version", "--enforce-eager"
    ) as server:
        server.post("/v1/completions", prompt="a\n\x1bbcdef")
        server.http.get("/version")
        wait_for(lambda: "prefix cache hit rate" in server.log())
        log = server.log()
    for words in (
        '"max_log_len":5',
        "--enforce-eager: no effect",
        "prompt: a\\n\\x1bbc\n",
        "output: Hello\n",
        "POST /v1/completions 200",
    ):
        assert words in log
    assert "GET /version" not in log


@pytest.mark.parametrize(
    "flags", ["--log-level warning", "--disable-uvicorn-access-log", "--uvicorn-log-level warning"]
)
def test_the_log_can_be_quiet(flags):
    with replay(["Hello."], *flags.split(), "--disable-log-stats", "--log-stats-interval", 0.1) as server:
        server.post(CHAT, **HELLO)
        assert "POST" not in server.log() and "hit rate" not in server.log()
