"""Running as a service: the unit, systemd's notices, SIGHUP, and what the log says."""

import json
import os
import pty
import re
import signal
import socket
import ssl
import subprocess

import pytest
from support.plain_llama import write_llama
from support.replay import MODEL, replay, replay_arguments
from support.server import ROOT, SLUICE, run, serve, wait_for

SERVICE = ROOT / "packaging" / "service"


def test_the_unit_is_valid_and_hardened_and_leaves_the_gpus(tmp_path):
    text = (SERVICE / "sluice.service").read_text()
    unit = tmp_path / "sluice.service"
    unit.write_text(text.replace("/usr/bin/sluice", str(SLUICE)))
    # It only warns of a key that it does not know.
    verified = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    exposure = ["systemd-analyze", "security", "--offline=true", "--threshold=20", unit]
    assert subprocess.run(exposure, capture_output=True).returncode == 0
    assert "\nDeviceAllow=char-nvidia* rw" in text
    assert not re.search("^(PrivateDevices|MemoryDenyWriteExecute|ProcSubset|PrivateUsers)=", text, re.M)
    assert run("serve", "--config", SERVICE / "sluice.yaml", "--dry-run").returncode == 0


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_of_readiness_health_reloads_and_the_end(tmp_path, abstract):
    address = f"{'@' * abstract}{tmp_path}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(60)

        def notice():
            return next(
                text for text in iter(lambda: manager.recv(999).decode(), None) if text != "WATCHDOG=1"
            )

        with replay(["Hello."], env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}) as server:
            assert notice() == "STATUS=Loading"
            assert notice() == f"READY=1\nSTATUS=Serving on {server.url}"
            assert [manager.recv(999) for _ in range(3)] == [b"WATCHDOG=1"] * 3
            server.process.send_signal(signal.SIGHUP)
            assert [notice(), notice()] == ["RELOADING=1", "READY=1"]
            server.process.terminate()
            assert notice() == "STOPPING=1" and server.process.wait(60) == 0


def test_sighup_reloads_the_certificate_and_the_keys_or_else_nothing(tmp_path):
    key, certificate, config = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "config.yaml"

    def issue(kind="ec -pkeyopt ec_paramgen_curve:P-256", to=certificate):
        make = f"openssl req -x509 -newkey {kind} -nodes -subj /CN=test"
        subprocess.run([*make.split(), "-keyout", key, "-out", to], check=True, capture_output=True)
        return to.read_text()

    def reload(words):
        before = server.log().count(words)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log().count(words) > before)
        # The client's connection is older than the reload.
        keys = [
            name
            for name in ("old", "new")
            if server.http.get("/v1/models", headers={"x-api-key": name}).is_success
        ]
        return ssl.get_server_certificate(("127.0.0.1", server.port)), keys

    first = issue()
    config.write_text("api-key: old")
    flags = ["--config", config, "--ssl-certfile", certificate, "--ssl-keyfile", key]
    client = {"base_url": "https://127.0.0.1:{port}", "headers": {"x-api-key": "old"}}
    with replay(["Hello."], *flags, client=client) as server:
        config.write_text("api-key: new")
        issue("ed25519", to=tmp_path / "other.pem")
        assert reload("nothing was reloaded: --ssl-keyfile") == (first, ["old"])
        second = issue()
        assert reload("reloaded 1 API keys and the certificate") == (second, ["new"])
        for text, words in (("", "--api-key is gone"), ("api-key: [", "not valid YAML")):
            config.write_text(text)
            issue()
            assert reload(words) == (second, ["new"])


def test_the_server_ends_with_its_terminal(tmp_path):
    leader, follower = pty.openpty()
    # Were the tests run under nohup, the server would rightly outlive its terminal.
    in_a_terminal = ["env", "--default-signal=HUP", "setsid", "--ctty"]
    command = [*in_a_terminal, SLUICE, "serve", *replay_arguments(tmp_path, ["Hello."]), "--port", "0"]
    with subprocess.Popen(
        [*command, "--response-store", "none"], stdin=follower, stderr=subprocess.PIPE
    ) as process:
        try:
            next(line for line in process.stderr if b"ready in" in line)
            os.close(follower)
            os.close(leader)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_access_line_has_the_duration_the_tokens_and_the_reason(tmp_path):
    with serve(write_llama(tmp_path), "--served-model-name", "m", "--threads", 1) as server:
        body = {"prompt": "x" * 70, "max_tokens": 5, "ignore_eos": True}
        server.post("/v1/completions", **body)
        server.http.post("/v1/completions", json=body | {"stream": True}, headers={"x-request-id": "r1"})
        server.http.post("/v1/completions", json=body | {"top_p": 7})
        with server.http.stream(
            "POST", "/v1/completions", json=body | {"stream": True, "max_tokens": 8000, "n": 8}
        ):
            pass
        wait_for(lambda: " 499 " in server.log())
        whole, streamed, refused, left = re.findall(
            r"POST /v1/completions (\d+) duration_ms=\d+ (.*)", server.log()
        )
    assert whole == ("200", 'model="m" prompt_tokens=70 cached_tokens=0 output_tokens=5')
    assert re.fullmatch(
        r'model="m" prompt_tokens=70 cached_tokens=6\d output_tokens=5 request_id="r1"', streamed[1]
    )
    assert refused[0] == "400" and re.fullmatch('model="m" reason="top_p must be .* 7"', refused[1])
    assert left[0] == "499" and "prompt_tokens=70" in left[1]


def test_a_json_log_has_one_object_on_each_line_whatever_a_request_holds():
    with replay(["Hello."], "--log-format", "json", "--enable-log-requests") as server:
        text = 'a"b\\\n\x1b é'
        usage = server.post("/v1/completions", prompt=text)["usage"]
        server.http.get("/absent", headers={"x-request-id": b'\xff"\xc3'})
        lines = [json.loads(line) for line in server.log_path.read_bytes().splitlines()]
    assert all(
        re.fullmatch(r"\d{4}-.*T.*\.\d{3}Z", line["time"]) and line["level"] == "info" for line in lines
    )
    prompt, served, refused = lines[-3:]
    assert prompt["message"] == "prompt: " + text
    assert (served["path"], served["status"], served["model"]) == ("/v1/completions", 200, MODEL)
    assert (served["prompt_tokens"], served["output_tokens"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    assert (refused["request_id"], refused["reason"]) == ('\ufffd"\ufffd', 'there is no route GET "/absent"')
    failed = run("serve", "/absent", "--log-format", "json", "--port", 0)
    assert failed.returncode != 0 and json.loads(failed.stderr.splitlines()[-1])["level"] == "error"


def test_start_up_says_where_responses_are_stored_and_none_stores_nothing(tmp_path):
    with replay(
        ["Hello."], "--response-store-max-age", 7200, env={"XDG_STATE_HOME": str(tmp_path)}
    ) as server:
        assert f"in {tmp_path}/sluice/responses.db for 2 hours, up to 1.0 GiB" in server.log()
    with replay(["Hello."], "--response-store", "none", env={"XDG_STATE_HOME": str(tmp_path)}) as server:
        assert "responses are not stored" in server.log()
        response = server.post("/v1/responses", input="Hi", store=True)
        assert response["store"] is False and response["status"] == "completed"
        for status, reply in (
            (404, server.http.get(f"/v1/responses/{response['id']}")),
            (404, server.http.delete(f"/v1/responses/{response['id']}")),
            (
                404,
                server.http.post(
                    "/v1/responses", json={"input": "Hi", "previous_response_id": response["id"]}
                ),
            ),
            (400, server.http.post("/v1/responses", json={"input": "Hi", "background": True})),
        ):
            assert reply.status_code == status and "--response-store none" in reply.text
    assert not list(tmp_path.iterdir()) and not os.path.exists("none")


def test_in_a_container_a_loopback_address_is_explained():
    with replay(["Hello."], env={"container": "podman"}) as server:
        assert "add --host 0.0.0.0" in server.log()
    with replay(["Hello."], "--host", "0.0.0.0", env={"container": "podman"}) as server:
        assert "add --host" not in server.log()
