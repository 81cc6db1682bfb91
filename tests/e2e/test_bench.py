"""The `sluice bench` commands with vLLM's flags and data sets, and `run-batch` in a pipeline."""

import json

import pytest
from support.replay import replay_arguments
from support.server import run, serve
from support.tiny import write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3")
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as running:
        yield running


@pytest.fixture
def sharegpt(tmp_path):
    turns = [["Tell me of the tide.", "It comes in twice a day."], ["a", "Too short a question."], ["Alone."]]
    entries = [{"conversations": [{"from": "human", "value": text} for text in texts]} for texts in turns]
    (tmp_path / "sharegpt.json").write_text(
        "\ufeff" + json.dumps([*entries, {}], indent=1).replace("\n", "\r\n")
    )
    return tmp_path / "sharegpt.json"


def figures(tmp_path, *arguments):
    done = run("bench", *arguments, "--output-json", tmp_path / "result.json")
    assert done.returncode == 0, done.stderr
    return json.loads((tmp_path / "result.json").read_text())


def served(server, *flags):
    done = run("bench", "serve", "--base-url", server.url, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_throughput_counts_every_token(tmp_path, model):
    sizes = ["--input-len", 20, "--output-len", 3, "--n", 2, "--num-prompts", 5, "--num-warmups", 1]
    result = figures(tmp_path, "throughput", "--model", model, *sizes, "--max-num-seqs", 2)
    assert (result["num_requests"], result["total_num_tokens"]) == (5, 5 * (20 + 2 * 3))
    assert result["tokens_per_second"] == pytest.approx(130 / result["elapsed_time"])
    refused = run("bench", "throughput", model, "--input-len", 60, "--output-len", 9, "--max-model-len", 64)
    assert refused.returncode == 2 and "60 input and 9 output tokens" in refused.stderr


def test_sharegpt_takes_the_lengths_of_its_usable_conversations(tmp_path, model, server, sharegpt):
    prompt, reply = (
        server.post("/tokenize", prompt=text)["count"]
        for text in ["Tell me of the tide.", "It comes in twice a day."]
    )
    flags = ["--dataset-name", "sharegpt", "--dataset-path", sharegpt, "--num-prompts", 3]
    assert figures(tmp_path, "throughput", model, *flags)["total_num_tokens"] == 3 * (prompt + reply)
    report = served(server, *flags, "--no-oversample", "--sharegpt-output-len", 2)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (prompt, 2)
    sharegpt.write_text("{oops")
    assert "is not JSON" in run("bench", "serve", "--base-url", server.url, *flags).stderr


def test_prefix_repetition_shares_its_prefixes(server):
    flags = ["--dataset-name", "prefix_repetition", "--num-prompts", 6, "--max-concurrency", 1]
    for name, value in {"prefix-len": 64, "suffix-len": 9, "num-prefixes": 2, "output-len": 1}.items():
        flags += [f"--prefix-repetition-{name}", value]
    report = served(server, *flags)
    assert report["total_input_tokens"] == 6 * 73 and 4 * 64 <= report["total_cached_tokens"] < 5 * 64


def test_a_command_line_of_vllms_saves_its_result(tmp_path, server):
    flags = "--backend openai-chat --endpoint /v1/chat/completions --dataset-name random --random-input-len 9"
    flags += " --random-output-len 20 --random-range-ratio 0.5 --num-prompts 4 --request-rate 50 --ignore-eos"
    flags += " --trust-remote-code --metric-percentiles 90,99.9 --save-result --metadata tp=1 --temperature 1"
    report = served(server, *flags.split(), "--result-dir", tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    assert json.loads(file.read_text()).items() >= (report | {"tp": "1", "request_rate": "50"}).items()
    assert report["completed"] == 4 and 40 <= report["total_output_tokens"] <= 120
    assert report["total_output_tokens"] != 80 and report["p90_e2el_ms"] <= report["p99.9_e2el_ms"]


def test_latency_and_startup(tmp_path, model):
    result = figures(tmp_path, "latency", model, "--output-len", 2, "--num-iters", 3, "--num-iters-warmup", 0)
    assert len(result["latencies"]) == 3 and result["percentiles"]["50"] == sorted(result["latencies"])[1]
    result = figures(tmp_path, "startup", model, "--num-iters-cold", 1, "--num-iters-warm", 2)
    assert [result["avg_cold_startup_time"]] == result["cold_startup_times"]
    assert len(result["warm_startup_times"]) == 2


@pytest.mark.parametrize("ends", [("-", "-"), ("/dev/stdin", "/dev/stdout")])
def test_run_batch_reads_and_writes_pipes(tmp_path, ends):
    arguments = replay_arguments(tmp_path, {"long": "word " * 50, "short": "word"})
    prompts = ["long", "short"] * 10
    lines = [
        json.dumps(
            {"custom_id": index, "url": "/v1/completions", "body": {"prompt": prompt, "max_tokens": 999}}
        )
        for index, prompt in enumerate(prompts)
    ]
    done = run(
        "run-batch",
        *arguments,
        "-i",
        ends[0],
        "-o",
        ends[1],
        input="\ufeff" + "\r\n".join(lines),
        cwd=tmp_path,
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and [result["custom_id"] for result in results] == list(range(20)), (
        done.stderr
    )
    assert results[1]["response"]["body"]["choices"][0]["text"] == "word" and not list(
        tmp_path.glob("*partial")
    )
