"""MTP heads, EAGLE3 heads and Gemma 4 assistants: their logits, their replies, and when they are left out."""

import functools
import json
import os
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import write_adapter
from support.disk_cache import wait_until_quiet
from support.draft_heads import (
    SHARED_TOKENS,
    Eagle3,
    Gemma4Assistant,
    Mtp,
    add_tensors,
    probe,
    write_right_head,
)
from support.emulator import LIBRARY, needs_emulator
from support.families import ALL_VARIANTS
from support.llama_cpp import convert
from support.parity import random_tokens
from support.server import run, serve
from support.tiny import write_checkpoint
from support.vision import VisionModel, data_url, picture

CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 8}
# Where two experts tie within rounding, CUDA and the reference may choose differently. These have no choice.
ALL_EXPERTS = {"num_experts_per_tok": 8}
UNGROUPED = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
HEADS = {
    "qwen3.5": lambda folder: Mtp(folder, "qwen3.5", 3),
    "qwen3.5-moe": lambda folder: Mtp(folder, "qwen3.5-moe", 3),
    "qwen3-next": lambda folder: Mtp(folder, "qwen3-next", 3),
    # Its head attends to every position, which is what the reference does within the indexer's budget.
    "qwen4-exp": lambda folder: Mtp(folder, "qwen4-exp", 1, indexer_budget=96),
    "qwen4": lambda folder: Mtp(folder, "qwen4", 1, indexer_budget=96),
    "glm4-moe": lambda folder: Mtp(folder, "glm4-moe", 1, **ALL_EXPERTS, **UNGROUPED),
    "glm4-moe-lite": lambda folder: Mtp(folder, "glm4-moe-lite", 1),
    "glm-5": lambda folder: Mtp(folder, "glm-5", 2),
    "deepseek-v3": lambda folder: Mtp(folder, "deepseek-v3", 1),
    "deepseek-v3.2": lambda folder: Mtp(folder, "deepseek-v3.2", 1),
    "eagle3-llama": lambda folder: Eagle3(folder, "llama", "eagle"),
    "eagle3-qwen3": lambda folder: Eagle3(folder, "qwen3", "speculators", "qwen3"),
    "eagle3-gpt-oss": lambda folder: Eagle3(folder, "gpt-oss", "modelopt", **ALL_EXPERTS),
    "gemma4": lambda folder: Gemma4Assistant(folder, "gemma4"),
    "gemma4-e2b": lambda folder: Gemma4Assistant(folder, "gemma4-e2b", **CENTROIDS),
    "gemma4-unified": lambda folder: Gemma4Assistant(folder, "gemma4-unified"),
}
# Keys and values are rounded to f16, and on CUDA queries too.
BOUNDS = {"cpu": 0.005, "cuda": 0.015, "ranks": 0.015}
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


def slow_but(quick, names=HEADS):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, HEADS[name](folder)

    return write


@pytest.fixture(scope="module")
def right_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("right")
    write_right_head(folder)
    return folder


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return {
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
        "SLUICE_EMULATED_GPUS": "1x8GiB",
        "XDG_CACHE_HOME": str(cache),
    }


def assert_logits_match(reference, model, head, length=80, device="cpu", env=None):
    tokens = random_tokens()[:length]
    runs = probe(device, model, head, tokens, env and os.environ | env)
    for found, hit in zip(runs, [None, SHARED_TOKENS], strict=True):
        prompt = tokens[:hit] + tokens[hit:][::-1] if hit else tokens
        expected = reference.logits(prompt, [token for token, _ in found], hit)
        for (token, logits), wanted in zip(found, expected, strict=True):
            scored = ~wanted.isnan()
            assert scored.sum() >= 256 and token == logits.argmax()
            torch.testing.assert_close(logits[scored], wanted[scored], atol=BOUNDS[device], rtol=1e-5)


@pytest.mark.parametrize("name", slow_but(["qwen3.5", "deepseek-v3.2", "eagle3-llama", "gemma4"]))
def test_logits(checkpoint, name):
    folder, head = checkpoint(name)
    assert_logits_match(head, folder, head.path)


def test_assistant_when_a_block_has_just_left_the_window(checkpoint):
    folder, head = checkpoint("gemma4")
    assert_logits_match(head, folder, head.path, length=84)


@needs_emulator
@pytest.mark.parametrize("name", slow_but(["deepseek-v3.2"]))
def test_logits_on_cuda(checkpoint, emulator, name):
    folder, head = checkpoint(name)
    assert_logits_match(head, folder, head.path, device="cuda", env=emulator)


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3-llama"])
def test_logits_on_two_cards(checkpoint, emulator, name):
    folder, head = checkpoint(name)
    assert_logits_match(
        head, folder, head.path, device="cuda", env=emulator | {"SLUICE_EMULATED_GPUS": "2x8GiB"}
    )


@needs_emulator
@pytest.mark.parametrize("name", slow_but(["eagle3-llama"]))
def test_logits_under_tensor_parallelism(checkpoint, emulator, name):
    folder, head = checkpoint(name)
    assert_logits_match(
        head, folder, head.path, device="ranks", env=emulator | {"SLUICE_EMULATED_GPUS": "2x8GiB"}
    )


@pytest.mark.slow
def test_logits_from_gguf(checkpoint, tmp_path):
    """llama.cpp's converter also shows that the tests' checkpoints have the layout that it expects."""
    heads, jobs = {}, []
    # Converting Qwen4 changes the converter's table of names, so DeepSeek goes before it.
    layers = {"deepseek-v3.2": 1, "glm4-moe": 1, "qwen3.5": 3, "qwen3-next": 3, "qwen4-exp": 1}
    for name, index in layers.items():
        variant = ALL_VARIANTS[name]
        budget = {"indexer_budget": 96} if name == "qwen4-exp" else {}
        heads[name] = Mtp(tmp_path / name, name, index, **(variant.gguf or {}) | budget)
        jobs.append((tmp_path / name, tmp_path / f"{name}.gguf"))
    gemma, assistant = checkpoint("gemma4")
    shutil.copytree(assistant.path, tmp_path / "assistant")
    for file in gemma.glob("tokenizer*"):
        shutil.copy(file, tmp_path / "assistant")
    jobs += [
        (gemma, tmp_path / "gemma.gguf"),
        (tmp_path / "assistant", tmp_path / "assistant.gguf", "--outtype", "f32"),
    ]
    jobs += [(tmp_path / "qwen3.5", tmp_path / "mtp.gguf", "--mtp")]  # last, since the flag stays set
    convert(jobs)
    for name, head in heads.items():
        assert_logits_match(head, tmp_path / f"{name}.gguf", None)
    assert_logits_match(heads["qwen3.5"], tmp_path / "qwen3.5", tmp_path / "mtp.gguf")
    assert_logits_match(assistant, tmp_path / "gemma.gguf", tmp_path / "assistant.gguf")


def head_alone(path=None, **config):
    """Flags under which every draft is the head's."""
    config |= {"model": str(path)} if path else {"method": "mtp"}
    return ["--speculative-config", json.dumps(config | {"prompt_lookup_max": 0})]


def conversations(server, count=4, tokens=40):
    """Two turns of a batch, the second from the prefix cache; a grammar; penalties; prompt logprobs."""
    generator = random.Random(3)
    shared = [generator.randrange(20, 500) for _ in range(45)]
    prompts = [shared[: 45 - 3 * i] + [generator.randrange(20, 500) for _ in range(9)] for i in range(count)]
    fields = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 2, "seed": 5, "return_token_ids": True}

    def complete(prompt, **more):
        (reply,) = server.complete_together([{"prompt": prompt} | fields | more])
        return [
            {key: choice.get(key) for key in ("token_ids", "logprobs", "prompt_logprobs")}
            for choice in reply["choices"]
        ]

    first = complete(prompts, temperature=1)
    longer = [prompt + reply["token_ids"] + [30] for prompt, reply in zip(prompts, first, strict=True)]
    grammar = {"structured_outputs": {"regex": r'(\{"name": "[a-z ]{3,9}"\} )+'}, "ignore_eos": False}
    return [
        first,
        complete(longer, temperature=0),
        complete(prompts[:2], temperature=0.7, **grammar),
        complete(prompts[0], temperature=0.7, frequency_penalty=0.5, prompt_logprobs=1),
    ]


SMALL = ["--max-model-len", 160, "--max-num-batched-tokens", 40, "--threads", 1, "--enable-control-routes"]


def assert_same_as_plain(folder, head, *flags, env=None, **sizes):
    """Returns the numbers of draft tokens, of accepted ones and of preemptions."""
    with serve(folder, *SMALL, *flags, "--no-speculation", env=env) as server:
        plain = conversations(server, **sizes)
    with serve(folder, *SMALL, *flags, *head_alone(head), env=env) as server:
        assert "drafts come from the" in server.log()
        assert conversations(server, **sizes) == plain
        assert server.metric(DRAFTED) > 0 and server.metric("vllm:prefix_cache_hits_total") > 0
        assert "cut short" not in server.log()
        return [server.metric(name) for name in (DRAFTED, ACCEPTED, "vllm:num_preemptions_total")]


@pytest.mark.parametrize("name", slow_but(["eagle3-llama", "gemma4"]))
def test_same_bits_as_plain_decoding(checkpoint, name):
    folder, head = checkpoint(name)
    assert_same_as_plain(folder, head.path)


def test_same_bits_under_preemption(checkpoint):
    folder, _ = checkpoint("deepseek-v3.2")
    *_, preemptions = assert_same_as_plain(folder, None, "--num-gpu-blocks-override", 9, tokens=48)
    assert preemptions > 0


def assert_greedy_drafts_are_accepted(server):
    """Returns the number of cached tokens."""
    fields = {"prompt": list(range(20, 120)), "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    reply = server.post("/v1/completions", **fields)
    assert server.metric(ACCEPTED) > 0.7 * server.metric(DRAFTED) > 0
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_right_head_has_its_drafts_accepted(right_head):
    _, accepted, _ = assert_same_as_plain(right_head, None)
    assert accepted > 0
    with serve(right_head, *SMALL, *head_alone()) as server:
        assert_greedy_drafts_are_accepted(server)


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3-llama", "gemma4"])
def test_same_bits_on_cuda(checkpoint, emulator, name):
    folder, head = checkpoint(name)
    assert_same_as_plain(folder, head.path, "--device", "cuda", env=emulator, count=2, tokens=6)


@needs_emulator
@pytest.mark.slow
def test_same_bits_under_tensor_parallelism(checkpoint, emulator):
    flags, env = (
        ["--device", "cuda", "--tensor-parallel-size", 2],
        emulator | {"SLUICE_EMULATED_GPUS": "2x8GiB"},
    )
    assert_same_as_plain(checkpoint("glm4-moe")[0], None, *flags, env=env, count=1, tokens=6)


@needs_emulator
@pytest.mark.slow
def test_same_bits_on_cuda_where_widths_decide_the_order_of_sums(tmp_path, emulator):
    """The head makes the last layer run on all rows, which must not change how its kernels are fused."""
    # In float32, k and v alone have their sums split, and a GEMM of q, k and v has too many outputs for that.
    sizes = {"hidden_size": 192, "num_attention_heads": 68, "head_dim": 128, "num_key_value_heads": 4}
    Mtp(tmp_path, "glm4-moe", 0, num_hidden_layers=1, first_k_dense_replace=0, **sizes)
    replies = []
    for flags in (["--no-speculation"], head_alone()):
        with serve(
            tmp_path, *SMALL, "--device", "cuda", "--dtype", "float32", *flags, env=emulator
        ) as server:
            replies.append(reply_of(server, max_tokens=1))
            log = server.log()
    assert replies[0] == replies[1] and "drafts come from the" in log


@pytest.mark.slow
def test_with_an_adapter(checkpoint, tmp_path):
    folder, head = checkpoint("eagle3-llama")
    write_adapter(tmp_path, write_checkpoint(tmp_path / "again", "llama", num_hidden_layers=7))
    replies = []
    for flags in (["--no-speculation"], head_alone(head.path)):
        with serve(folder, *SMALL, "--enable-lora", "--lora-modules", f"a={tmp_path}", *flags) as server:
            server.model = "a"
            replies.append(conversations(server))
            drafted = server.metric(DRAFTED)
    assert replies[0] == replies[1] and drafted > 0


@pytest.mark.slow
def test_with_an_image(tmp_path):
    model = VisionModel(tmp_path, "qwen3.5")
    Mtp(tmp_path / "text", "qwen3.5", 3)
    stored = load_file(tmp_path / "text" / "model.safetensors")
    add_tensors(tmp_path, {name: tensor for name, tensor in stored.items() if name.startswith("mtp.")})
    content = [{"type": "image_url", "image_url": {"url": data_url(picture(96, 64))}}]
    request = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 12,
        "seed": 1,
        "logprobs": True,
    }
    replies = []
    for flags in (["--no-speculation"], head_alone()):
        with model.serve(*flags) as server:
            replies.append(server.post("/v1/chat/completions", ignore_eos=True, **request)["choices"])
            drafted, log = server.metric(DRAFTED), server.log()
    assert replies[0] == replies[1] and drafted > 0 and "cut short" not in log


@pytest.mark.slow
def test_the_disk_cache_serves_the_head_too(right_head, tmp_path):
    for cached in (0, 99):
        with serve(right_head, *SMALL, "--kv-cache-dir", tmp_path, *head_alone()) as server:
            assert assert_greedy_drafts_are_accepted(server) == cached
            wait_until_quiet(tmp_path)


def reply_of(server, max_tokens=12):
    fields = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    reply = server.post("/v1/completions", prompt=random_tokens()[:30], **fields)
    return reply["choices"][0]["logprobs"]


def test_on_by_default_and_off_by_flag(right_head):
    with serve(right_head, *SMALL) as server:
        reply_of(server)
        assert "drafts come from the MTP head" in server.log() and server.metric(ACCEPTED) > 0
    with serve(right_head, *SMALL, "--no-speculation") as server:
        assert "MTP" not in server.log()


def test_by_default_it_never_shortens_the_context(right_head):
    def context_and_log(*flags):
        with serve(right_head, "--kv-cache-memory-bytes", 4 << 20, *flags) as server:
            return server.http.get("/v1/models").json()["data"][0]["max_model_len"], server.log()

    plain, _ = context_and_log("--no-speculation")
    default, log = context_and_log()
    asked, asked_log = context_and_log(*head_alone())
    assert asked < plain == default and "drafts come from the MTP head" in asked_log
    assert f"the MTP head is not used: it would shorten the context from {plain} to {asked} tokens" in log


def test_a_damaged_head_stops_nothing(right_head, tmp_path):
    with serve(right_head, *SMALL, "--no-speculation") as server:
        expected = reply_of(server)
    shutil.copytree(right_head, tmp_path, dirs_exist_ok=True)
    add_tensors(tmp_path, {"mtp.fc.weight": torch.full((128, 256), torch.nan, dtype=torch.bfloat16)})
    with serve(tmp_path, *SMALL) as server:
        assert reply_of(server) == expected and "drafts come from the MTP head" in server.log()
    with serve(tmp_path, *SMALL, "--quantization", "int8") as server:
        assert reply_of(server) and "without its draft head" in server.log()
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with serve(tmp_path, *SMALL) as server:
        assert reply_of(server) == expected
        assert re.search(r"the draft head is not used: .*mtp\.layers\.0\.mlp\.up_proj", server.log())


def test_a_head_that_does_not_suit_is_named_in_the_log(checkpoint):
    llama, eagle = checkpoint("eagle3-llama")
    for folder, flags, message in [
        (llama, head_alone(), "the checkpoint has no MTP head"),
        (
            llama,
            head_alone(checkpoint("gemma4")[1].path),
            "an assistant for Gemma 4, and the model's type is llama",
        ),
        (llama, head_alone(llama, method="eagle3"), "holds no EAGLE3 head"),
        (checkpoint("deepseek-v3.2")[0], head_alone(eagle.path), "eagle_aux_hidden_state_layer_ids"),
    ]:
        with serve(folder, *SMALL, *flags) as server:
            assert reply_of(server) and message in server.log() and server.metric(DRAFTED) == 0


def test_the_plan_counts_the_head(checkpoint):
    folder, head = checkpoint("eagle3-llama")
    plans = [run("plan", folder, "--json", *flags) for flags in ([], head_alone(head.path))]
    assert [plan.returncode for plan in plans] == [0, 0], plans[1].stderr
    without, with_head = (json.loads(plan.stdout)["devices"][0]["weight_bytes"] for plan in plans)
    assert with_head > without
