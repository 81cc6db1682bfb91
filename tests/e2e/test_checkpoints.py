"""Checkpoints as their publishers write them, and as operators treat them."""

import json
import os
import shutil

import pytest
import torch
from support.packing import (
    AUTO_ROUND,
    GROUP,
    SYMMETRIC,
    mlp_modules,
    pack_gptq,
    pack_nibbles,
    rewrite,
    round_groups,
)
from support.parity import assert_matches
from support.server import run, serve
from support.tiny import write_checkpoint

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 20}
GREEDY = {"prompt": [20, 21, 22], "max_tokens": 4, "temperature": 0, "logprobs": 1}


def answer_and_log(folder, *flags):
    with serve(folder, "--max-model-len", 256, *flags) as server:
        reply = server.post("/v1/chat/completions", **QUESTION, temperature=0)
        return reply["choices"][0]["message"]["content"], server.log()


@pytest.mark.parametrize(
    ("stored_zero", "settings"),
    [
        pytest.param(
            8, SYMMETRIC | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, id="gptq-sym-with-dynamic"
        ),
        pytest.param(
            7,
            AUTO_ROUND | {"extra_config": {"model.layers.0.self_attn.q_proj": {"bits": 16}}},
            id="autoround",
        ),
    ],
)
def test_smollm2_with_packed_mlps(smollm2, tmp_path, stored_zero, settings):
    def pack(tensors):
        for module in mlp_modules(tensors):
            pack_gptq(tensors, module, 8, stored_zero)

    answer, log = answer_and_log(rewrite(smollm2, tmp_path / "m", pack, quantization_config=settings))
    shutil.rmtree(tmp_path)
    assert "The capital of France is Paris." in answer
    assert "does not use" not in log


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, "llama")
    return folder


@pytest.mark.parametrize(
    ("settings", "less", "by_override"),
    [
        (SYMMETRIC | {"dynamic": {r"+:.*\.down_proj": {"sym": False}}}, 1, False),
        (SYMMETRIC | {"sym": False, "dynamic": {".*(gate|up)_proj": {"sym": True}}}, 1, True),
        (
            AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {".*down_proj": {"sym": False}}},
            0,
            False,
        ),
    ],
)
def test_some_modules_have_zero_points(tmp_path, settings, less, by_override):
    model = write_checkpoint(tmp_path / "plain", "llama")

    def pack(tensors):
        for module in mlp_modules(tensors):
            rows, columns = tensors[f"{module}.weight"].shape
            zeros = torch.randint(6, 11, (rows, columns // GROUP, 1))
            pair = (zeros, zeros - less) if "down" in module else (8, 8)
            model.get_submodule(module).weight.data = pack_gptq(tensors, module, *pair)

    folder = rewrite(
        tmp_path / "plain", tmp_path / "m", pack, quantization_config=SYMMETRIC if by_override else settings
    )
    assert_matches(
        folder,
        model,
        *(["--hf-overrides", json.dumps({"quantization_config": settings})] if by_override else []),
    )


def test_tied_flag_with_stored_head(tmp_path):
    model = write_checkpoint(tmp_path / "plain", "llama")

    def nest(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    folder = rewrite(tmp_path / "plain", tmp_path / "m", nest)
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    (folder / "config.json").write_text(
        json.dumps(wrapper | {"tie_word_embeddings": True, "text_config": text})
    )
    assert_matches(folder, model)


def test_start_up_names_the_tensors_that_are_not_used(llama, tmp_path):
    known = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.k_scale",
        "mtp.fc.weight",
        "model.layers.2.eh_proj.weight",
        "vision_tower.norm.weight",
    ]
    unknown = [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.self_attn.q_norm.weight",
        "model.norm.bias",
        "model.layers.0.mlp.up_proj.weight_scale",
    ]
    folder = rewrite(
        llama,
        tmp_path / "m",
        lambda tensors: tensors.update({name: torch.ones(1) for name in known + unknown}),
        num_nextn_predict_layers=1,
    )
    with serve(folder) as server:
        (warning,) = [line for line in server.log().splitlines() if "does not use" in line]
    assert (
        f"4 of the checkpoint's tensors ({unknown[3]}, {unknown[0]} and 1 like it, {unknown[2]})" in warning
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [("mlp.up_proj", ["-q", "int8"]), ("self_attn.o_proj", ["-q", "int4"]), ("input_layernorm", [])],
)
def test_a_nan_weight_is_not_rounded_away(llama, tmp_path, name, flags):
    folder = rewrite(
        llama,
        tmp_path / "m",
        lambda tensors: tensors[f"model.layers.1.{name}.weight"].view(-1)[70].fill_(torch.nan),
    )
    result = run("check", folder, *flags)
    assert result.returncode == 1 and "holds nan" in result.stderr.splitlines()[-1].lower()


def completion(server):
    return server.post("/v1/completions", **GREEDY)["choices"][0]["logprobs"]


def test_online_fp8_runs_as_int8_and_says_so(llama):
    with serve(llama, "-q", "fp8") as fp8, serve(llama, "-q", "int8") as int8:
        assert completion(fp8) == completion(int8)
        assert "--quantization fp8 runs as int8" in fp8.log()


@pytest.mark.parametrize("layout", ["packed", "moe-prefix"])
def test_community_names_of_gemma4s_experts(tmp_path, layout):
    model = write_checkpoint(tmp_path / "plain", "gemma4-moe")

    def rename(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors.pop(name)
            if layout == "packed":
                codes, scales, model.get_parameter(name).data = round_groups(stack, 32)
                tensors |= {f"{name}_packed": pack_nibbles(codes), f"{name}_scale": scales}
                continue
            layer, kinds = name.removesuffix("_proj").split(".experts.")
            for expert, weight in enumerate(stack):
                for kind, part in zip(kinds.split("_"), weight.chunk(len(kinds.split("_"))), strict=True):
                    tensors[f"{layer}.moe.experts.{expert}.{kind}_proj.weight"] = part.clone()

    assert_matches(rewrite(tmp_path / "plain", tmp_path / "m", rename), model)


@pytest.mark.parametrize("variant", ["qwen3", "qwen2"], ids=["launch-qwen3-reranker", "untied"])
def test_a_reranker_made_with_classifier_from_token(tmp_path, variant):
    model = write_checkpoint(tmp_path, variant)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    flags = ["--runner", "pooling", "--max-model-len", 512, "--dtype", "float32", "--hf-overrides"]
    query, documents = "Why does the build fail?", ["Pears are ripe.", "A header is missing."]
    (tmp_path / "chat_template.jinja").unlink()
    with serve(tmp_path, *flags, json.dumps(overrides)) as server:
        results = server.post("/v1/rerank", query=query, documents=documents)["results"]
        no, yes, first, *seconds = (
            server.post("/tokenize", prompt=text)["tokens"] for text in ["n", "y", query, *documents]
        )
    assert len(results) == 2
    for result in results:
        logits = model(torch.tensor([first + seconds[result["index"]]])).logits[0, -1]
        assert result["relevance_score"] == pytest.approx(
            (logits[yes] - logits[no]).sigmoid().item(), abs=1e-3
        )
    refusal = run(
        "check", tmp_path, *flags, json.dumps(overrides | {"classifier_from_token": ["n", "no such token"]})
    )
    assert "must be a list of tokens in the model's vocabulary" in refusal.stderr


def overwrite(file):
    with open(file, "r+b") as stream:
        stream.seek(file.stat().st_size // 8)
        stream.write(bytes(file.stat().st_size // 2))


@pytest.mark.parametrize(
    "damage", [overwrite, lambda file: os.truncate(file, 100)], ids=["overwritten", "truncated"]
)
def test_weights_that_change_while_serving_fail_by_name(llama, tmp_path, damage):
    folder = shutil.copytree(llama, tmp_path / "m")
    with serve(folder) as server:
        completion(server)
        damage(folder / "model.safetensors")
        for _ in range(2):
            reply = server.http.post("/v1/completions", json={"model": server.model, **GREEDY})
            assert reply.status_code == 500
        assert "model.safetensors has been overwritten or truncated" in reply.text + server.log()


def test_weights_that_are_replaced_by_renaming_keep_serving(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "m")
    with serve(folder) as server:
        before = completion(server)
        (folder / "new").write_bytes(b"other")
        (folder / "new").rename(folder / "model.safetensors")
        assert completion(server) == before
