"""`sluice plan`, the same check in `serve`, dummy weights, and `sluice models`."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save
from support.server import run, serve

SMALL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 4096,
    "torch_dtype": "bfloat16",
}
HUGE = SMALL | {
    "hidden_size": 1 << 16,
    "intermediate_size": 1 << 18,
    "num_hidden_layers": 500,
    "num_attention_heads": 512,
}
MEDIUM = SMALL | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "vocab_size": 32000,
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
GREEDY = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 1}
MIB = 1 << 20


def folder_with(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plan(model, *flags, env=None):
    result = run("plan", model, "--json", *flags, env=env)
    return result.returncode, json.loads(result.stdout)


def test_a_config_alone_is_enough(tmp_path):
    folder_with(tmp_path, SMALL | {"time_step_limit": [0, float("inf")]})
    (tmp_path / "chat_template.jinja").write_text("{{ tools }}<tool_call>")
    status, found = plan(tmp_path)
    assert (status, found["supported"], found["fits"], found["checked"]) == (0, True, True, "config")
    assert (found["model_type"], found["dialect"], found["longest_context"]) == ("llama", "hermes", 2048)
    assert found["download_bytes"] == 2 * (2 * 4096 * 128 + 2 * (4 * 128 * 128 + 3 * 128 * 256))
    assert re.search(r"Supported +yes.*Dialect +hermes.*Fits +yes", run("plan", tmp_path).stdout, re.S)


def test_what_does_not_fit_gets_a_remedy_that_works(tmp_path):
    flags = [folder_with(tmp_path, SMALL), "--kv-cache-memory-bytes", 2 * MIB]
    status, found = plan(*flags, "--max-model-len", 2048)
    assert (status, found["supported"], found["fits"]) == (4, True, False)
    longest = found["longest_context"]
    assert found["remedies"][0] == f"--max-model-len {longest}"
    assert found["remedies"][1].startswith("--kv-cache-dtype fp8") and (
        plan(*flags, "--max-model-len", 2048, "--kv-cache-dtype", "fp8")[0] == 0
    )
    assert [plan(*flags, "--max-model-len", length)[0] for length in (longest, longest + 1)] == [0, 4]
    status, found = plan(folder_with(tmp_path, HUGE))
    assert (status, found["longest_context"]) == (4, 0) and "further memory on CPU" in found["remedies"][-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "novel"}, "model_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method"),
    ],
)
def test_a_refusal_names_its_cause_and_advises_no_download(tmp_path, change, cause):
    status, found = plan(folder_with(tmp_path, SMALL | change))
    assert (status, found["supported"]) == (1, False)
    assert cause in found["reason"] and "download" not in found["reason"]


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8.25),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.self_attn", "mlp"]}, 16),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}, 4.5),
        (
            {
                "quant_method": "gptq",
                "sym": True,
                "dynamic": {r"+:model\.layers": {"bits": 8, "group_size": 32}},
            },
            8.5,
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.5),
        ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}, 4.5),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {
                    "a": {
                        "targets": ["Linear"],
                        "weights": {"num_bits": 4, "type": "float", "group_size": 32},
                    }
                },
            },
            4.25,
        ),
    ],
)
def test_dummy_weights_have_the_configs_format(tmp_path, settings, bits):
    def weight_bytes(config):
        return plan(folder_with(tmp_path, config))[1]["devices"][0]["weight_bytes"]

    saved = weight_bytes(MEDIUM) - weight_bytes(MEDIUM | {"quantization_config": settings})
    assert 16 - saved * 8 / (12 * (4 * 1024 * 1024 + 3 * 1024 * 3072)) == pytest.approx(bits, abs=0.05)
    folder_with(tmp_path, SMALL | EXPERTS | {"quantization_config": settings})
    with serve(tmp_path, "--load-format", "dummy") as server:
        logprobs = server.post("/v1/completions", **GREEDY)["choices"][0]["logprobs"]["token_logprobs"]
    assert len(logprobs) == 4 and all(-8.3 < logprob < -0.5 for logprob in logprobs)


def test_dummy_weights_are_the_same_on_every_start_and_chat(tmp_path):
    replies = []
    for threads in (1, 2):
        with serve(folder_with(tmp_path, SMALL), "--load-format", "dummy", "--threads", threads) as server:
            messages = [{"role": "user", "content": "Hi"}]
            replies.append(
                server.post(
                    "/v1/chat/completions", messages=messages, max_tokens=8, temperature=0, logprobs=True
                )["choices"]
            )
            assert "the weights are random" in server.log()
    assert replies[0] == replies[1] and replies[0][0]["message"]["content"]


def peak_bytes(server):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


def test_the_memory_figure_is_near_the_real_one(tmp_path):
    flags = [
        folder_with(tmp_path, MEDIUM),
        "--load-format",
        "dummy",
        "--max-model-len",
        256,
        "--kv-cache-memory-bytes",
        16 * MIB,
    ]
    (device,) = plan(*flags)[1]["devices"]
    with serve(*flags) as server:
        assert peak_bytes(server) == pytest.approx(device["loaded_bytes"], rel=0.1)


class Handler(http.server.BaseHTTPRequestHandler):
    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        data = self.server.files[Path(self.path).name]
        self.start(200, len(data), ETag=f'"{hashlib.sha256(data).hexdigest()}"')

    def do_GET(self):
        name = Path(self.path).name
        siblings = [{"rfilename": file} for file in self.server.files]
        data = self.server.files.get(name, json.dumps({"sha": "c" * 40, "siblings": siblings}).encode())
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted:
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        elif name.endswith(".safetensors"):
            self.server.meeting.wait(60)
        self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        self.start(206 if wanted else 200, len(data))
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """Sends a whole shard only while the other is being asked for too."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.sent = {}
        self.meeting = threading.Barrier(2)
        self.scratch = home / "scratch"
        self.scratch.mkdir()
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "TMPDIR": str(self.scratch),
            "no_proxy": "127.0.0.1",
        }

    def publish(self, config, **more_tensors):
        shapes = {"model.norm": [128]}
        for layer in ("model.layers.0", "model.layers.1"):
            shapes |= {f"{layer}.self_attn.{name}_proj": [128, 128] for name in "qkvo"}
            shapes |= {f"{layer}.mlp.{name}_proj": [256, 128] for name in ("gate", "up")}
            shapes |= {f"{layer}.{name}_layernorm": [128] for name in ("input", "post_attention")}
            shapes[f"{layer}.mlp.down_proj"] = [128, 256]
        shards = {
            "a.safetensors": shapes | more_tensors,
            "b.safetensors": {"model.embed_tokens": [4096, 128], "lm_head": [4096, 128]},
        }
        for file, shard in shards.items():
            self.files[file] = save(
                {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shard.items()}
            )
        places = {f"{name}.weight": file for file, shard in shards.items() for name in shard}
        self.files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
        self.files["config.json"] = json.dumps(config).encode()
        self.files["tokenizer.json"] = b"{}"

    def assert_sent_only_headers(self):
        assert "tokenizer.json" not in self.sent and max(self.sent.values()) < MIB / 2
        assert not list(self.scratch.iterdir())


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_model_is_planned_from_its_headers_and_then_listed(hub):
    hub.publish(SMALL, novel=[4])
    status, remote = plan("some/model", env=hub.variables)
    hub.assert_sent_only_headers()
    assert (status, remote["checked"]) == (0, "tensors")
    assert remote["download_bytes"] == len(hub.files["a.safetensors"]) + len(hub.files["b.safetensors"])
    assert "novel.weight" in remote["warnings"][0]

    assert run("download", "some/model", env=hub.variables).returncode == 0
    assert not hub.meeting.broken
    local = plan("some/model", env=hub.variables)[1]
    assert local["download_bytes"] == 0
    assert local["devices"][0]["loaded_bytes"] == remote["devices"][0]["loaded_bytes"]
    (listed,) = json.loads(run("models", "--json", env=hub.variables).stdout)
    assert (listed["model"], listed["revision"], listed["supported"]) == ("some/model", "main", True)
    assert listed["bytes"] == sum(map(len, hub.files.values()))
    assert re.fullmatch(r"some/model +main +5.\d MiB +supported\n", run("models", env=hub.variables).stdout)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"model_type": "novel"}, [], 'some/model/config.json: model_type is "novel"'),
        ({"num_hidden_layers": 3}, [], "has no tensor model.layers.2"),
        ({}, ["--gpu-memory-utilization", 1e-6], "No weights were downloaded"),
    ],
)
def test_serve_refuses_before_it_downloads(hub, change, flags, cause):
    hub.publish(SMALL | change)
    result = run("serve", "some/model", "--port", 0, *flags, env=hub.variables)
    assert result.returncode == 1 and cause in result.stderr
    hub.assert_sent_only_headers()


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
)
def test_low_bit_gguf_types_stay_small_in_memory(hub, tmp_path, kind):
    width, words = 1024, 4096
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for key, value in {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 8,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"a long header, word {index}" for index in range(words)])
    writer.add_token_types([1] * words)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, rows in [("token_embd", words), *((f"blk.0.{name}", width) for name in matrices)]:
        blocks = np.zeros((rows, width // weights * size), np.uint8)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file = hub.files[f"m-{kind}.gguf"] = (tmp_path / "m.gguf").read_bytes()
    status, found = plan(f"some/model:{kind}", env=hub.variables)
    assert (status, found["download_bytes"]) == (0, len(file))
    hub.assert_sent_only_headers()
    assert 1 <= found["devices"][0]["weight_bytes"] / ((words + 7 * width) * width // weights * size) <= 1.25


@pytest.mark.parametrize(
    ("model", "row"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "retrieval"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "retrieval"),
        ("openai/whisper-tiny", "transcription"),
    ],
)
def test_check_and_plan_suit_other_kinds_of_model(model, row):
    result = run("check", model)
    assert result.returncode == 0 and f"| {row} | ok |" in result.stdout, result.stdout + result.stderr
    assert plan(model)[0] == 0
    assert f"| {row} | FAILED |" in run("check", model, "--load-format", "dummy").stdout
