"""/sleep frees a model's memory, and /wake_up gives the same bits."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.emulator import LIBRARY, needs_emulator
from support.plain_llama import sampled, write_llama, write_lora
from support.server import serve, wait_for

FLAGS = ["--enable-sleep-mode", "--threads", 1]


@pytest.fixture
def model(tmp_path):
    return write_llama(tmp_path / "model")


def control(server, route, status=200):
    reply = server.http.post(route)
    assert reply.status_code == status, reply.text
    return reply.json()


def is_sleeping(server):
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def test_sleep_frees_nine_tenths_of_a_real_models_process_and_waking_gives_the_same_bits(gpt2):
    with serve(gpt2, *FLAGS) as server:
        before = sampled(server)
        awake = server.metric("process_resident_memory_bytes")
        steps = server.metric("sluice:engine_steps_total")
        for level, state in ((1, "weights_offloaded"), (2, "discard_all")):
            assert control(server, f"/sleep?level={level}") == {"status": "paused", "level": level}
            assert server.metric("process_resident_memory_bytes") < 0.1 * awake
            assert (
                server.metric("vllm:engine_sleep_state", state)
                == server.metric("vllm:engine_sleep_state")
                == 1
            )
            assert server.metric("sluice:engine_steps_total") >= steps > 0
            assert is_sleeping(server) and server.http.get("/health").status_code == 200
            assert control(server, "/is_scaling_elastic_ep")["phase"] == "idle"
            (card,) = server.http.get("/v1/models").json()["data"]
            assert (card["status"], card["max_model_len"]) == ("sleeping", 1024)
            refused = server.http.post("/v1/completions", json={"prompt": "Hi"})
            assert refused.status_code == 503 and "asleep" in refused.text
            assert control(server, "/wake_up") == {"status": "resumed", "tags": None}
            assert sampled(server) == before and not is_sleeping(server)


@needs_emulator
def test_sleep_frees_a_gpu(model, tmp_path):
    env = {
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
        "SLUICE_EMULATED_GPUS": "1x2GiB",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    with serve(model, *FLAGS, "--device", "cuda", "--kv-cache-memory-bytes", "1G", env=env) as server:
        before = sampled(server, max_tokens=2)
        # The emulator maps what a card would hold.
        mapped = server.metric("process_virtual_memory_bytes")
        control(server, "/sleep")
        assert mapped - server.metric("process_virtual_memory_bytes") > 0.9 * 2**30
        # The card has no room for a second cache of this size.
        control(server, "/wake_up")
        assert sampled(server, max_tokens=2) == before
        assert len(re.findall("of weights, on cuda:0", server.log())) == 2


def test_data_parallel_engines_sleep_and_wake_together(model):
    with serve(model, "--enable-sleep-mode", "--data-parallel-size", 2) as server:
        before = sampled(server), control(server, "/is_scaling_elastic_ep")["data_parallel_size"]
        control(server, "/sleep")
        assert server.metric("sluice:model_loaded") == 0
        control(server, "/wake_up")
        assert (sampled(server), control(server, "/is_scaling_elastic_ep")["data_parallel_size"]) == before


def test_level_1_keeps_the_weights_and_level_2_takes_new_ones(model):
    with serve(model, *FLAGS) as server:
        before = sampled(server)
        control(server, "/sleep")
        write_llama(model, seed=1)
        assert "sleep at level 2" in control(server, "/wake_up", 503)["error"]["message"]
        assert is_sleeping(server)
        control(server, "/sleep?level=2")
        assert control(server, "/wake_up?tags=weights") == {"status": "paused", "tags": ["weights"]}
        assert is_sleeping(server) and server.metric("sluice:model_loaded") == 0
        assert control(server, "/wake_up?tags=kv_cache")["status"] == "resumed"
        after = sampled(server)
        control(server, "/sleep")
        assert control(server, "/wake_up?tags=weights&tags=kv_cache")["status"] == "resumed"
        for route in ("/sleep?level=3", "/sleep?mode=soon", "/wake_up?tags=all"):
            control(server, route, 400)
        control(server, "/sleep?model=other", 404)
        assert not is_sleeping(server)
    with serve(model, *FLAGS) as fresh:
        assert before != after == sampled(fresh)


def test_level_0_keeps_the_cache_and_adapters_outlast_a_sleep(model, tmp_path):
    with serve(model, *FLAGS, "--enable-lora", "--enable-lora-routes", "--seed", 0) as server:
        adapter = {"lora_name": "tuned", "lora_path": str(write_lora(tmp_path / "adapter"))}
        assert server.http.post("/v1/load_lora_adapter", json=adapter).status_code == 200
        unseeded = sampled(server, seed=None, max_tokens=20)
        tuned = sampled(server, "tuned")
        assert tuned != sampled(server)

        def cached():
            usage = server.post("/v1/completions", prompt="x" * 70, max_tokens=1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        cached()
        control(server, "/sleep?level=0")
        assert is_sleeping(server) and server.metric("sluice:model_loaded") == 1
        control(server, "/wake_up?tags=scheduling")
        assert cached() >= 64
        control(server, "/sleep")
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]][1:] == ["tuned"]
        control(server, "/resume")
        assert sampled(server, seed=None, max_tokens=20) != unseeded
        assert cached() == 0 and sampled(server, "tuned") == tuned


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")])
def test_open_requests_end_as_the_mode_says(model, mode, reason):
    with serve(model, *FLAGS) as server, ThreadPoolExecutor() as threads:
        control(server, "/pause?mode=keep")
        running = threads.submit(server.post, "/v1/completions", prompt="Hi", max_tokens=50, ignore_eos=True)
        wait_for(lambda: server.http.get("/load").json()["server_load"] == 1)
        control(server, f"/sleep?mode={mode}")
        assert running.result()["choices"][0]["finish_reason"] == reason
        assert server.metric("sluice:model_loaded") == 0
        late = threads.submit(server.http.post, "/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
        wait_for(lambda: late.done() or server.metric("sluice:model_waiting_requests") == 1)
        control(server, "/wake_up")
        assert late.result().status_code == (200 if mode == "keep" else 503)


def test_a_background_response_ends_and_can_be_read_during_the_sleep(model):
    with serve(model, *FLAGS) as server:
        control(server, "/pause?mode=keep")
        started = server.post("/v1/responses", input="Hi", background=True)
        control(server, "/sleep")
        assert server.http.get(f"/v1/responses/{started['id']}").json()["status"] == "cancelled"
        server.process.terminate()
        assert server.process.wait(60) == 0
