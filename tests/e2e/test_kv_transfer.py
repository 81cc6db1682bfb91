"""--kv-transfer-config when something is amiss: the prompt is computed again, and the reply is the same."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess

import pytest
from support.kv_transfer import BLOCK, FLAGS, complete, completion, transfer_config, valkey_program
from support.server import free_port, run, serve, wait_for
from support.tiny import write_checkpoint

LENGTH = len(completion(0)["prompt"])
# UCX would otherwise listen on every network card.
LOOPBACK = {"UCX_NET_DEVICES": "lo"}
KEYS = ["--api-key", "first", "second", "--prefix-cache-per-api-key"]
seeds = itertools.count()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


@pytest.fixture(scope="module")
def lone(model):
    with serve(model, *FLAGS) as server:
        yield server


@pytest.fixture
def port():
    return free_port()


def prefill_server(model, port, *flags, **options):
    config = transfer_config("NixlConnector", "kv_producer")
    return serve(model, *FLAGS, *config, "--kv-side-channel-port", port, *flags, env=LOOPBACK, **options)


def decode_server(model, port, *flags, client=None, **extra):
    config = transfer_config("NixlConnector", "kv_consumer", peers=[f"localhost:{port}"], **extra)
    return serve(model, *FLAGS, *config, *flags, env=LOOPBACK, client=client)


def prefilled(server, **more):
    """A new request, as the router would then send it to a decode server."""
    request = completion(next(seeds), **more)
    first = request | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return request | {"kv_transfer_params": server.post("/v1/completions", **first)["kv_transfer_params"]}


def computed(server, request, lone):
    found, count = complete(server, request)
    assert found == complete(lone, request)[0]
    return count


def test_a_prefill_server_may_die_come_back_and_hang(model, port, lone):
    with decode_server(model, port, timeout_seconds=1) as decode:
        with prefill_server(model, port) as prefill:
            wait_for(lambda: computed(decode, prefilled(prefill), lone) <= BLOCK)
            orphan = prefilled(prefill)
        assert computed(decode, orphan, lone) == LENGTH
        assert f"cannot read KV blocks from the prefill server localhost:{port}" in decode.log()

        with prefill_server(model, port) as prefill:
            wait_for(lambda: computed(decode, prefilled(prefill), lone) <= BLOCK)
            requests = [prefilled(prefill) for _ in range(2)]
            prefill.process.send_signal(signal.SIGSTOP)
            os.waitpid(prefill.process.pid, os.WUNTRACED)
            assert [computed(decode, request, lone) for request in requests] == [LENGTH] * 2
            assert "it did not answer in time" in decode.log()
            prefill.process.send_signal(signal.SIGCONT)
            wait_for(lambda: computed(decode, prefilled(prefill), lone) <= BLOCK)
            decode.process.terminate()
            prefill.process.terminate()
            assert (decode.process.wait(60), prefill.process.wait(60)) == (0, 0)


def test_a_health_probe_sent_to_the_side_channel_does_no_harm(model, port, lone):
    with prefill_server(model, port, "-dp", 2) as prefill, decode_server(model, port, "-dp", 2) as decode:
        for probe in (b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(probe)
        # Either engine of one server can fetch what either engine of the other has computed.
        for _ in range(2):
            assert computed(decode, prefilled(prefill), lone) <= BLOCK


def test_nothing_crosses_a_salt_or_a_key(model, port, lone):
    client = {"headers": {"Authorization": "Bearer first"}}
    with (
        prefill_server(model, port, *KEYS, client=client) as prefill,
        decode_server(model, port, *KEYS, client=client) as decode,
    ):
        request = prefilled(prefill, cache_salt="ours")
        assert computed(decode, request | {"cache_salt": "theirs"}, lone) == LENGTH
        assert computed(decode, request | {"cache_salt": None}, lone) == LENGTH
        decode.http.headers["Authorization"] = "Bearer second"
        assert computed(decode, request, lone) == LENGTH
        decode.http.headers["Authorization"] = "Bearer first"
        assert computed(decode, request, lone) <= BLOCK


def test_another_layout_an_unlisted_peer_and_bad_parameters(model, port, lone):
    with (
        prefill_server(model, port, "--kv-cache-dtype", "fp8") as prefill,
        decode_server(model, port) as decode,
        socket.create_server(("127.0.0.1", 0)) as stranger,
    ):
        assert computed(decode, prefilled(prefill), lone) == LENGTH
        assert "are of another model, cache type or instruction set" in decode.log()

        request = prefilled(prefill)
        request["kv_transfer_params"]["remote_port"] = stranger.getsockname()[1]
        assert computed(decode, request, lone) == LENGTH
        assert "is not in kv_connector_extra_config.peers" in decode.log()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()

        for field, value in [("remote_port", 0), ("remote_host", None), ("do_remote_decode", True)]:
            params = request["kv_transfer_params"] | {field: value}
            reply = decode.http.post("/v1/completions", json=request | {"kv_transfer_params": params})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, f"kv_transfer_params.{field}")


@contextlib.contextmanager
def valkey(folder, port):
    """Gives a function that runs a command there."""
    command = [valkey_program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--dir", folder, "--requirepass", "secret"]
    cli = [valkey_program("valkey-cli"), "-p", str(port), "-a", "secret", "-n", "2"]

    def ask(*words):
        return subprocess.run([*cli, *map(str, words)], capture_output=True, text=True).stdout.split()

    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: ask("PING") == ["PONG"])
            yield ask
        finally:
            process.kill()


def test_a_damaged_value_in_valkey_is_computed_and_saved_again(model, port, lone, tmp_path):
    password = tmp_path / "password"
    password.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    url = f"valkey://127.0.0.1:{port}/2"
    config = transfer_config("ValkeyConnector", valkey_url=url, valkey_password_file=str(password))
    with valkey(tmp_path, port) as ask, serve(model, *FLAGS, *config, "--enable-control-routes") as server:
        request = completion(next(seeds))

        def computed_without_memory(**more):
            server.post("/pause")
            server.post("/resume")
            return computed(server, request | more, lone)

        wait_for(lambda: computed_without_memory() <= BLOCK)
        names = ask("KEYS", "*")
        assert 0 < int(ask("TTL", names[0])[0]) <= 86400
        for name in names:
            ask("SETRANGE", name, 100, "damage")
        assert computed_without_memory() == LENGTH
        assert "is damaged" in server.log()
        wait_for(lambda: computed_without_memory() <= BLOCK)
        assert computed_without_memory(cache_salt="theirs") == LENGTH

        ask("SET", "someone-elses", "value")
        server.post("/reset_prefix_cache")
        wait_for(lambda: ask("KEYS", "*") == ["someone-elses"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-transfer-config", json.dumps({"kv_connector": "Other"})], "one of NixlConnector, Valkey"),
        ([*transfer_config("LMCacheConnectorV1"), "--dry-run"], "one of NixlConnector, Valkey"),
        (transfer_config("ValkeyConnector"), "valkey_url is required"),
        (transfer_config("ValkeyConnector", valkey_url="http://localhost"), "must be valkey://HOST"),
        (transfer_config("ValkeyConnector", valkey_url="valkey://:secret@localhost"), "no password"),
        (transfer_config("NixlConnector", peers=["http://localhost"]), "must be HOST[:PORT]"),
        ([*transfer_config("NixlConnector"), "--kv-side-channel-host", "0.0.0.0"], "can reach"),
        ([*transfer_config("NixlConnector"), "--no-enable-prefix-caching"], "--enable-prefix-caching"),
    ],
)
def test_bad_settings_are_refused(model, port, flags, message):
    result = run("serve", model, "--port", port, *flags)
    assert result.returncode != 0 and message in result.stderr and "secret" not in result.stderr
