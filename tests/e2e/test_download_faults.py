"""`sluice download` is killed in the middle of a file, and its disk fills up."""

import hashlib
import http.server
import json
import os
import random
import subprocess
import threading
from pathlib import Path

import huggingface_hub
import pytest
from support.server import SLUICE, run, wait_for

MODEL = "some/model"
COMMIT = "c" * 40
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
FILES = {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
    FIRST: random.Random(1).randbytes(300_000),
    SECOND: random.Random(2).randbytes(900_000),
}
HELD_AT = 400_000


def etag(name):
    data = FILES[name]
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        name = Path(self.path).name
        self.start(200, len(FILES[name]), ETag=f'"{etag(name)}"')

    def do_GET(self):
        if self.path.startswith("/api/"):
            body = json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}).encode()
            self.start(200, len(body))
            self.wfile.write(body)
            return
        name = Path(self.path).name
        first = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.fetched.append((name, first))
        rest = FILES[name][first:]
        self.start(206 if first else 200, len(rest))
        if name == SECOND and first == 0:
            self.wfile.write(rest[:HELD_AT])
            self.server.may_finish.wait()
            rest = rest[HELD_AT:]
        self.wfile.write(rest)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """Stops part of the way through the second shard, until `may_finish` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fetched = []  # each file's name, and the byte asked for first
        self.may_finish = threading.Event()


class Cache:
    def __init__(self, home, hub):
        self.folder = home / "hub"
        self.repository = self.folder / "models--some--model"
        self.partial = self.repository / "blobs" / f"{etag(SECOND)}.incomplete"
        self.variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.folder),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "no_proxy": "127.0.0.1",
        }

    def download(self, **variables):
        return run("download", MODEL, env=self.variables | variables)

    def start_download(self):
        """Gives the process once it has written all that the hub will send for now."""
        environment = os.environ | self.variables
        process = subprocess.Popen(
            [SLUICE, "download", MODEL], env=environment, stderr=subprocess.PIPE, text=True
        )
        wait_for(lambda: self.partial.exists() and self.partial.stat().st_size == HELD_AT)
        wait_for((self.repository / "snapshots" / COMMIT / FIRST).exists)
        return process

    def visible_files(self):
        return {file.name: file.read_bytes() for file in (self.repository / "snapshots" / COMMIT).iterdir()}

    def assert_lacks_only_the_second_shard(self):
        assert self.visible_files() == {name: data for name, data in FILES.items() if name != SECOND}
        assert not (self.repository / "blobs" / etag(SECOND)).exists()
        offline = self.download(HF_HUB_OFFLINE="1")
        assert (offline.returncode, offline.stdout) == (3, "")

    def assert_completes(self):
        result = self.download()
        assert result.returncode == 0, result.stderr
        assert self.visible_files() == FILES
        assert {file.name for file in (self.repository / "blobs").iterdir()} == {etag(name) for name in FILES}
        assert self.download(HF_HUB_OFFLINE="1").stdout == result.stdout


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_finish.set()
        server.shutdown()


def kill_in_the_second_shard(cache, hub):
    with cache.start_download() as process:
        process.kill()
    hub.may_finish.set()
    hub.fetched.clear()


def test_a_killed_download_keeps_what_it_had_and_resumes(hub, tmp_path):
    cache = Cache(tmp_path, hub)
    kill_in_the_second_shard(cache, hub)
    cache.assert_lacks_only_the_second_shard()
    cache.assert_completes()
    assert hub.fetched == [(SECOND, HELD_AT)]


def test_a_corrupt_partial_file_is_downloaded_again(hub, tmp_path):
    cache = Cache(tmp_path, hub)
    kill_in_the_second_shard(cache, hub)
    cache.partial.write_bytes(bytes(HELD_AT))
    cache.assert_completes()
    assert hub.fetched == [(SECOND, HELD_AT), (SECOND, 0)]


def test_huggingface_hub_shares_the_cache_of_a_killed_download(hub, tmp_path):
    cache = Cache(tmp_path, hub)
    kill_in_the_second_shard(cache, hub)
    for name in FILES:
        file = huggingface_hub.hf_hub_download(
            MODEL, name, cache_dir=cache.folder, endpoint=hub.url, token=False
        )
        assert Path(file).read_bytes() == FILES[name]
    assert cache.download().stdout == f"{Path(file).parent}\n"
    assert hub.fetched == [(SECOND, 0)]
    assert huggingface_hub.scan_cache_dir(cache.folder).warnings == []


def fill(disk, leaving=0):
    filler = disk / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(4 << 20))
    os.truncate(filler, filler.stat().st_size - leaving)
    return filler


def assert_blames_the_disk(status, message, *words):
    assert (status, message.count("\n")) == (1, 1), message
    assert all(word in message for word in (*words, "make room there", "HF_HOME")), message


def test_a_disk_that_fills_during_a_file_is_named_and_the_file_resumes(hub, small_disk):
    cache = Cache(small_disk, hub)
    with cache.start_download() as process:
        filler = fill(small_disk)
        hub.may_finish.set()
        message = process.stderr.read()
    assert_blames_the_disk(process.returncode, message, str(cache.partial), "No space left on device")
    cache.assert_lacks_only_the_second_shard()
    kept = cache.partial.stat().st_size
    filler.unlink()
    hub.fetched.clear()
    cache.assert_completes()
    assert kept >= HELD_AT and hub.fetched == [(SECOND, kept)]


def test_a_download_does_not_start_without_enough_disk_space(hub, small_disk):
    cache = Cache(small_disk, hub)
    hub.may_finish.set()
    filler = fill(small_disk, leaving=600_000)
    result = cache.download()
    assert_blames_the_disk(result.returncode, result.stderr, f"{SECOND} needs 1 MiB")
    cache.assert_lacks_only_the_second_shard()
    filler.unlink()
    cache.assert_completes()
    assert sorted(hub.fetched) == sorted((name, 0) for name in FILES)


def test_a_download_fails_if_its_ref_cannot_be_written(hub, small_disk):
    cache = Cache(small_disk, hub)
    hub.may_finish.set()
    cache.assert_completes()
    (cache.repository / "refs" / "main").unlink()
    filler = fill(small_disk)
    result = cache.download()
    assert_blames_the_disk(result.returncode, result.stderr, "refs/main")
    assert {entry.name for entry in cache.repository.iterdir()} == {"blobs", "refs", "snapshots"}
    filler.unlink()
    cache.assert_completes()
