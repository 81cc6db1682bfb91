"""The Python API, beside the server."""

import argparse
import asyncio
import dataclasses
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.replay import call_text, thought_text, write_model, write_script
from support.server import ROOT, serve, wait_for

from sluice import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    LoRARequest,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPTS = ["The capital of France is", "Grüße aus", "1, 2, 3,"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(smollm2):
    return LLM(smollm2, max_model_len=2048, max_num_seqs=4)


@pytest.fixture(scope="module")
def server(smollm2):
    with serve(smollm2, "--max-model-len", 2048) as running:
        yield running


def metric(llm, name):
    return sum(found.value for found in llm.get_metrics() if found.name == name)


def python(*arguments, **options):
    paths = [str(ROOT / "build" / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def scripted(folder, script, kind=LLM, **arguments):
    write_model(folder, "hermes", published=False)
    write_script(folder / "script.jsonl", script)
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    return kind(folder, replay=folder / "script.jsonl", **parsers, **arguments)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def test_generate_gives_the_servers_bits(llm, server):
    fields = {"n": 2, "seed": 7, "temperature": 0.9, "top_p": 0.9, "max_tokens": 6, "logprobs": 3}
    fields |= {"prompt_logprobs": 1, "repetition_penalty": 1.1}
    outputs = llm.generate(PROMPTS, SamplingParams(**fields), use_tqdm=False)
    reply = server.post("/v1/completions", prompt=PROMPTS, return_token_ids=True, **fields)
    assert [output.prompt for output in outputs] == PROMPTS
    ours = [(output, choice) for output in outputs for choice in output.outputs]
    for (output, choice), theirs in zip(ours, reply["choices"], strict=True):
        assert (choice.text, choice.token_ids) == (theirs["text"], theirs["token_ids"])
        assert choice.finish_reason == theirs["finish_reason"] and output.finished
        assert [next(iter(position)) for position in choice.logprobs] == choice.token_ids
        chosen = [
            place[token].logprob for place, token in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        assert np.array_equal(np.float32(chosen), np.float32(theirs["logprobs"]["token_logprobs"]))
        assert choice.cumulative_logprob == pytest.approx(sum(chosen))
        assert output.prompt_token_ids == theirs["prompt_token_ids"] and output.prompt_logprobs[0] is None
        for mine, other in zip(output.prompt_logprobs[1:], theirs["prompt_logprobs"][1:], strict=True):
            assert {token: (np.float32(one.logprob), one.rank) for token, one in mine.items()} == {
                int(token): (np.float32(one["logprob"]), one["rank"]) for token, one in other.items()
            }


def test_chat_and_the_tokenizer_agree_with_the_server(llm, server):
    (output,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
    reply = server.post("/v1/chat/completions", messages=QUESTION, temperature=0, return_token_ids=True)
    (choice,) = output.outputs
    assert (
        choice.text == choice.content == reply["choices"][0]["message"]["content"] and "Paris" in choice.text
    )
    assert (choice.finish_reason, choice.logprobs, choice.cumulative_logprob) == ("stop", None, None)

    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    assert text == output.prompt == tokenizer.decode(reply["prompt_token_ids"])
    assert tokenizer(text).input_ids == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert tokenizer.convert_ids_to_tokens(choice.token_ids[-1]) == tokenizer.eos_token == "<|im_end|>"
    (again,) = llm.generate(TokensPrompt(prompt_token_ids=output.prompt_token_ids), GREEDY, use_tqdm=False)
    assert again.prompt is None and again.outputs[0].token_ids == choice.token_ids[:8]


def test_each_prompt_may_have_its_own_params_and_more_prompts_than_fit_keep_their_order(llm, capsys):
    counts = [1 + index % 3 for index in range(20)]
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in counts]
    outputs = llm.generate([np.array([100 + index]) for index in range(20)], params)
    assert [output.prompt_token_ids for output in outputs] == [[100 + index] for index in range(20)]
    assert [len(output.outputs[0].token_ids) for output in outputs] == counts
    assert len({output.request_id for output in outputs}) == 20
    assert "20/20" in capsys.readouterr().err
    assert llm.generate([]) == []


def test_structured_outputs_and_stops(llm):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [3]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=["red", "blue"])),
        SamplingParams(temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(json=schema)),
        SamplingParams(temperature=0, stop=" 6"),
        SamplingParams(temperature=0, max_tokens=1, logit_bias={28: 100, 29: -float("inf")}),
    ]
    colour, number, count, biased = (one.outputs[0] for one in llm.generate([PROMPTS[2]] * 4, params))
    assert colour.text in ("red", "blue") and json.loads(number.text) == {"n": 3}
    assert (count.text, count.stop_reason) == (" 4, 5,", " 6") and biased.token_ids == [28]


def test_beam_search_gives_the_servers_beams(llm, server):
    (output,) = llm.beam_search([{"prompt": PROMPTS[0]}], BeamSearchParams(beam_width=3, max_tokens=4))
    reply = server.post(
        "/v1/completions", prompt=PROMPTS[0], use_beam_search=True, n=3, max_tokens=4, temperature=0
    )
    assert [beam.text for beam in output.sequences] == [PROMPTS[0] + one["text"] for one in reply["choices"]]
    scores = [beam.cum_logprob for beam in output.sequences]
    assert scores == sorted(scores, reverse=True) and scores[0] < 0


def test_chat_parses_reasoning_and_tool_calls_beside_the_raw_text(tmp_path):
    raw = thought_text("hermes", "Look it up.") + call_text("hermes", "weather", {"city": "Oslo"})
    llm = scripted(tmp_path, {"sunny": "It is sunny.", "Oslo": raw})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": "Weather in Oslo?"}]
    params = SamplingParams(max_tokens=200)
    (choice,) = llm.chat(messages, params, tools=tools)[0].outputs
    (call,) = choice.tool_calls
    assert (choice.text, choice.reasoning, choice.content) == (raw, "Look it up.", "")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    messages.append({"role": "assistant", "tool_calls": choice.tool_calls})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "sunny"})
    (output,) = llm.chat(messages, params, tools=tools)
    assert (
        '"name": "weather"' in output.prompt.split("assistant")[1]
        and output.outputs[0].text == "It is sunny."
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: SamplingParams(temperature=-1), "temperature.*-1"),
        (lambda llm: SamplingParams(top_p=float("nan")), "top_p.*nan"),
        (lambda llm: SamplingParams(max_tokens=0), "max_tokens.*0"),
        (lambda llm: SamplingParams(n="many"), "n must.*many"),
        (lambda llm: StructuredOutputsParams(regex="a", choice=["b"]), "regex.*choice"),
        (lambda llm: LLM("m", max_modle_len=5), r"max_modle_len\nDid you mean max_model_len"),
        (lambda llm: LLM("m", max_num_seqs=-3), "^max_num_seqs.*-3"),
        (lambda llm: LLM("m", hf_overrides=print), "hf_overrides"),
        (lambda llm: llm.generate(["a", None]), r"prompts\[1\].*None"),
        (lambda llm: llm.generate(["a", [10**6]]), r"prompts\[1\].*1000000"),
        (lambda llm: llm.generate(["a"], [GREEDY] * 2), "sampling_params has 2"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "sampling_params.*SamplingParams"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda llm: llm.generate("a", SamplingParams(logprobs=21)), "max_logprobs"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "folder")), "enable_lora"),
        (lambda llm: llm.chat("Hello"), "messages.*Hello"),
        (lambda llm: llm.chat([{"content": "Hello"}]), r"messages\[0\].role"),
        (lambda llm: llm.chat(QUESTION, chat_template="{{ 1 }}"), "chat_template"),
        (lambda llm: llm.embed("a"), "embed.*runner"),
    ],
)
def test_a_bad_argument_is_named(llm, call, words):
    with pytest.raises(ValueError, match=words):
        call(llm)


def test_a_bad_prompt_late_in_the_list_is_refused_before_any_work_is_waited_for(llm):
    with pytest.raises(ValueError, match=r"prompts\[50\].*2048"):
        llm.generate(["a"] * 50 + ["word " * 3000], ENDLESS)
    wait_for(lambda: metric(llm, "vllm:num_requests_running") == 0)


def test_speculation_is_on_unless_the_keyword_turns_it_off(llm, smollm2):
    plain = LLM(smollm2, max_model_len=64, speculation=False)
    prompt = "red green blue, " * 4
    assert llm.generate(prompt, GREEDY)[0].outputs == plain.generate(prompt, GREEDY)[0].outputs
    drafts = "vllm:spec_decode_num_drafts"
    assert metric(plain, drafts) == 0 < metric(llm, drafts)


def test_ctrl_c_cancels_and_leaves_the_object_usable(llm):
    before = llm.generate(PROMPTS, GREEDY)

    def interrupt():  # it can only get this far if generate has released the GIL
        wait_for(lambda: metric(llm, "vllm:num_requests_running") > 0)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 50, ENDLESS)
    signal.signal(signal.SIGINT, previous)
    wait_for(lambda: metric(llm, "vllm:num_requests_running") + metric(llm, "vllm:num_requests_waiting") == 0)
    assert [one.outputs for one in llm.generate(PROMPTS, GREEDY)] == [one.outputs for one in before]


def test_threads_share_one_llm(llm):
    alone = [output.outputs for output in llm.generate(PROMPTS, GREEDY)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].outputs, PROMPTS)) == alone


def test_metrics_and_the_prefix_cache(llm):
    prompt, tokens = "word " * 80, metric(llm, "vllm:generation_tokens")
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    assert llm.generate(prompt, params)[0].num_cached_tokens == 0
    assert llm.generate(prompt, params)[0].num_cached_tokens > 0
    assert llm.reset_prefix_cache() and llm.generate(prompt, params)[0].num_cached_tokens == 0
    assert metric(llm, "vllm:generation_tokens") == tokens + 6
    (latency,) = (one for one in llm.get_metrics() if one.name == "vllm:time_to_first_token_seconds")
    assert latency.buckets["+Inf"] == latency.count >= 3 and latency.sum > 0


def test_sleep_and_del_free_the_model(smollm2, caplog):
    params = SamplingParams(max_tokens=4, logprobs=1, seed=1)
    with caplog.at_level(logging.INFO, "sluice"):
        other = LLM(smollm2, max_model_len=256, enforce_eager=True, port=1)
    warnings = " ".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "enforce_eager" in warnings and "port: no effect" in warnings
    assert any(record.levelno == logging.INFO for record in caplog.records)
    before, loaded = other.generate("Hi", params)[0].outputs, resident_megabytes()
    other.sleep()
    assert other.is_sleeping() and resident_megabytes() < loaded - 200
    with pytest.raises(RuntimeError, match="wake_up"):
        other.generate("Hi")
    other.wake_up(["weights"])
    assert other.is_sleeping()
    other.wake_up(["kv_cache"])
    assert other.generate("Hi", params)[0].outputs == before
    other.sleep(0)
    with pytest.raises(RuntimeError, match="wake_up"):
        other.generate("Hi")
    other.wake_up()
    assert other.generate("Hi", params)[0].outputs == before

    tokenizer, loaded = other.get_tokenizer(), resident_megabytes()
    gc.disable()
    del other
    gc.enable()
    assert resident_megabytes() < loaded - 200 and tokenizer.decode(tokenizer.encode("Hi")) == "Hi"


def test_pooling_gives_the_servers_bits():
    texts = ["The tide comes in twice a day.", "Paris"] + [f"Text {index}" for index in range(40)]
    embedder, reranker = LLM(MINILM), LLM(MARCO, runner="pooling")
    with serve(MINILM) as first, serve(MARCO) as second:
        vectors = [item["embedding"] for item in first.post("/v1/embeddings", input=texts)["data"]]
        scores = [
            [item["score"] for item in one.post("/score", text_1="Tides?", text_2=texts)["data"]]
            for one in (first, second)
        ]
        classes = second.post("/classify", input="Paris")["data"][0]["probs"]
    embedded = embedder.embed(texts)
    assert np.array_equal(np.float32([one.outputs.embedding for one in embedded]), np.float32(vectors))
    assert embedded[1].prompt_token_ids == [101, 3000, 102] and embedded[1].outputs.hidden_size == 384
    for model, expected in zip((embedder, reranker), scores, strict=True):
        assert np.array_equal(
            np.float32([one.outputs.score for one in model.score("Tides?", texts)]), np.float32(expected)
        )
        assert np.float32(model.score(["a", "Tides?"], ["b", "Paris"])[1].outputs.score) == np.float32(
            expected[1]
        )
    assert np.array_equal(np.float32(reranker.classify("Paris")[0].outputs.probs), np.float32(classes))
    assert embedder.encode("Paris", pooling_task="token_embed")[0].outputs.data.shape == (3, 384)
    assert np.linalg.norm(embedder.encode("Paris", PoolingParams(use_activation=False))[0].outputs.data) > 2
    (cut,) = embedder.embed("word " * 600, tokenization_kwargs={"truncate_prompt_tokens": 9})
    assert len(cut.prompt_token_ids) == 9

    async def encode():
        return [output async for output in AsyncLLM(MINILM).encode("Paris", PoolingParams(), "id")]

    assert np.array_equal(asyncio.run(encode())[0].outputs.data, np.float32(vectors[1]))


def test_images_and_adapters_give_the_servers_tokens(tmp_path):
    import io

    from PIL import Image
    from support.adapters import write_adapter
    from support.tiny import write_checkpoint
    from support.vision import TOWERS, VisionModel, data_url, picture

    file, fields = picture(60, 40), {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
    (tmp_path / "vlm").mkdir()
    VisionModel(tmp_path / "vlm", next(iter(TOWERS)))
    with serve(tmp_path / "vlm") as server:
        messages = [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(file)}}]}
        ]
        reply = server.post("/v1/chat/completions", messages=messages, logprobs=True, **fields)
    messages = [
        {"role": "user", "content": [{"type": "image_pil", "image_pil": Image.open(io.BytesIO(file))}]}
    ]
    (choice,) = LLM(tmp_path / "vlm").chat(messages, SamplingParams(logprobs=0, **fields))[0].outputs
    expected = [place["logprob"] for place in reply["choices"][0]["logprobs"]["content"]]
    assert np.array_equal(
        np.float32([next(iter(one.values())).logprob for one in choice.logprobs]), np.float32(expected)
    )

    write_adapter(tmp_path / "lora", write_checkpoint(tmp_path / "model", "qwen3"), spread=0.5)
    with serve(tmp_path / "model", "--lora-modules", f"tuned={tmp_path / 'lora'}") as server:
        reply = server.post("/v1/completions", model="tuned", prompt="Hi", return_token_ids=True, **fields)
    adapters = [LoRARequest("tuned", 1, str(tmp_path / "lora")), None]
    llm = LLM(tmp_path / "model", enable_lora=True)
    tuned, plain = llm.generate(["Hi"] * 2, SamplingParams(**fields), lora_request=adapters)
    assert tuned.outputs[0].token_ids == reply["choices"][0]["token_ids"] != plain.outputs[0].token_ids


def test_async_streams_and_cancels(smollm2, llm):
    engine = AsyncLLM.from_engine_args(EngineArgs(model=smollm2, max_model_len=2048))
    whole = [output.outputs[0] for output in llm.generate(PROMPTS, GREEDY)]

    async def stream(index, kind):
        params = dataclasses.replace(GREEDY, output_kind=kind)
        return [output async for output in engine.generate(PROMPTS[index], params, str(index))]

    async def main():
        cumulative, delta, final = await asyncio.gather(*map(stream, range(3), RequestOutputKind))
        assert cumulative[-1].outputs == [whole[0]] and [one.outputs for one in final] == [[whole[2]]]
        assert "".join(output.outputs[0].text for output in delta) == whole[1].text
        assert sum((output.outputs[0].token_ids for output in delta), []) == whole[1].token_ids
        assert [output.finished for output in delta] == [False] * (len(delta) - 1) + [True]

        async for output in engine.generate("a", ENDLESS, "aborted"):
            if not output.finished:
                with pytest.raises(ValueError, match="request_id 'aborted'"):
                    await anext(engine.generate("a", GREEDY, "aborted"))
            await engine.abort("aborted")
        assert output.outputs[0].finish_reason == "abort" and output.outputs[0].token_ids

        params = dataclasses.replace(ENDLESS, output_kind=RequestOutputKind.FINAL_ONLY)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(engine.generate("a", params, "cancelled")), 0.1)
        assert engine.get_num_unfinished_requests() == 0

    asyncio.run(main())
    wait_for(lambda: metric(engine, "vllm:num_requests_running") == 0)
    engine.shutdown()


def test_engine_args_come_from_a_command_line(tmp_path):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    write_model(tmp_path, "hermes", published=False)
    write_script(tmp_path / "script", ["Hello"])
    flags = [
        "--model",
        str(tmp_path),
        "--replay",
        str(tmp_path / "script"),
        "--max-model-len",
        "1k",
        "-tp",
        "1",
    ]
    args = parser.parse_args([*flags, "--no-enable-prefix-caching", "--served-model-name", "a", "b"])
    for arguments in (vars(args), dataclasses.asdict(EngineArgs.from_cli_args(args))):
        assert LLM(**arguments).model_config.max_model_len == 1000


@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_follows_the_results(tmp_path, count):
    llm = scripted(tmp_path, {"Q": "A"})
    llm.generate(["Q"] * 1000, use_tqdm=False)
    before = resident_megabytes()
    outputs = llm.generate(["Q"] * count, use_tqdm=False)
    assert all(output.outputs[0].text == "A" for output in outputs)
    assert resident_megabytes() - before < 0.002 * count


def test_a_script_for_vllm_runs_unchanged(tmp_path, smollm2):
    (tmp_path / "script.py").write_text(
        "import importlib.metadata, sys\n"
        "from vllm import LLM, EngineArgs, SamplingParams\n"
        "from vllm.lora.request import LoRARequest\n"
        "from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
        "llm = LLM(**vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()))\n"
        f"(output,) = llm.generate({PROMPTS[0]!r}, SamplingParams(temperature=0, max_tokens=3))\n"
        "print(output.outputs[0].text)\n"
        "print(importlib.metadata.version('vllm'), {'torch', 'numpy'} & sys.modules.keys())\n"
    )
    done = python("-m", "sluice", tmp_path / "script.py", "--model", smollm2, "--max_model_len", 64)
    assert done.returncode == 0 and "Paris" in done.stdout and "0.36.0 set()" in done.stdout, done.stderr


def test_importing_sluice_does_not_shadow_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("real = True")
    done = python("-c", "import sluice, vllm; print(vllm.real); sluice.install_as_vllm()", cwd=tmp_path)
    assert done.stdout == "True\n" and "imported already" in done.stderr


def test_the_example_answers(smollm2):
    assert "Paris" in python(ROOT / "examples" / "generate.py", smollm2).stdout


@pytest.mark.slow
def test_the_ray_example_answers_each_row(tmp_path, smollm2, monkeypatch):
    pytest.importorskip("ray", reason="it needs ray[data]")
    capitals = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
    rows = [
        {"question": f"What is the capital of {country}?", "city": city} for country, city in capitals.items()
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # else its workers starve on a busy machine
    done = python(
        ROOT / "examples/ray_data.py", smollm2, tmp_path / "in.jsonl", tmp_path / "out", "--max-tokens", 10
    )
    assert done.returncode == 0, done.stderr
    answers = [
        json.loads(line) for file in (tmp_path / "out").iterdir() for line in file.read_text().splitlines()
    ]
    assert sorted(row["city"] for row in answers if row["city"] in row["answer"]) == sorted(capitals.values())
