"""Images, against transformers, on small checkpoints with random weights."""

import base64
import contextlib
import functools
import http.server
import io
import json
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from support.server import serve
from support.vision import TOWERS, VisionModel, data_url, picture

NEW_TOKENS = 4


def chat(server, *parts, **fields):
    """Bytes are an image's file, and a tuple holds its URL."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": data_url(part) if isinstance(part, bytes) else part[0]},
        }
        for part in parts
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20, "return_token_ids": True}
    return server.http.post("/v1/chat/completions", json=body | {"return_tokens_as_token_ids": True} | fields)


def scores(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["logprobs"]["content"]


def assert_matches(vlm, reply, content, files, bound=0.003):
    found = scores(reply)
    prompt, expected = vlm.logprobs(content, files, reply.json()["choices"][0]["token_ids"])
    assert reply.json()["prompt_token_ids"] == prompt and len(found) == NEW_TOKENS
    worst = max(
        abs(entry["logprob"] - row[int(entry["token"].removeprefix("token_id:"))].item())
        for place, row in zip(found, expected, strict=True)
        for entry in place["top_logprobs"]
    )
    print(f"worst {worst:.5f}")
    assert worst < bound


@pytest.mark.parametrize("variant", TOWERS)
def test_logprobs_match_transformers(tmp_path, variant):
    vlm = VisionModel(tmp_path, variant)
    files = [picture(500, 230), picture(21, 50, seed=1), picture(96, 160, seed=2)]
    with vlm.serve() as server:
        reply = chat(server, "Compare", files[0], "with", files[1], files[2], "please.")
        assert_matches(vlm, reply, "Compare{}with{}{}please.", files)
        again = chat(server, "Compare", files[0], "with", files[1], files[2], "please.")
        assert scores(again) == scores(reply)
        assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 60

        alone = [scores(chat(server, file, cache_salt="alone")) for file in files]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda file: scores(chat(server, file)), files)) == alone


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return VisionModel(tmp_path_factory.mktemp("vlm"), "qwen3.5")


@pytest.fixture(scope="module")
def server(vlm):
    with vlm.serve("--limit-mm-per-prompt", '{"image": 20}') as server:
        yield server


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return picture(96, 64, "JPEG", exif=exif)


FILES = {
    "clear png": picture(96, 64, mode="RGBA"),
    "grey png": picture(96, 64, mode="L"),
    "palette png": picture(96, 64, mode="P", transparency=3),
    "jpeg": picture(100, 70, "JPEG"),
    "progressive grey jpeg": picture(100, 70, "JPEG", "L", progressive=True),
    "webp": picture(100, 70, "WEBP"),
    "clear lossless webp": picture(96, 64, "WEBP", "RGBA", lossless=True),
    **{f"jpeg in orientation {orientation}": turned(orientation) for orientation in range(2, 9)},
}


@pytest.mark.parametrize("name", FILES)
def test_image_formats_modes_and_orientations(vlm, server, name):
    assert_matches(vlm, chat(server, FILES[name], "What?"), "{}What?", [FILES[name]])


def test_every_api_takes_images_in_messages_and_in_results(server):
    def answers(file):
        url, text = data_url(file), {"type": "text", "text": "Look"}
        source = {"type": "base64", "media_type": "image/png", "data": base64.encodebytes(file).decode()}
        chat_parts = [text, {"type": "image_url", "image_url": {"url": url}}]
        blocks = [text, {"type": "image", "source": source}]
        inputs = [text | {"type": "input_text"}, {"type": "input_image", "image_url": url}]
        result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
        for chat_message, message, item in [
            ({"role": "user", "content": chat_parts}, blocks, {"role": "user", "content": inputs}),
            (
                {"role": "tool", "tool_call_id": "c", "content": chat_parts},
                [result],
                {"type": "function_call_output", "call_id": "c", "output": inputs},
            ),
        ]:
            limits = {"temperature": 0, "max_tokens": 12, "max_output_tokens": 12}
            messages = [{"role": "user", "content": message}]
            first = server.post("/v1/chat/completions", messages=[chat_message], **limits)
            said, count = first["choices"][0]["message"]["content"], first["usage"]["prompt_tokens"]
            assert server.post("/v1/messages", messages=messages, **limits)["content"][0]["text"] == said
            assert (
                server.post("/v1/responses", input=[item], **limits)["output"][0]["content"][0]["text"]
                == said
            )
            assert server.post("/v1/messages/count_tokens", messages=messages)["input_tokens"] == count > 64
            yield said

    for one, other in zip(answers(picture(256, 256)), answers(picture(256, 256, seed=1)), strict=True):
        assert one != other


def test_the_prefix_cache_is_keyed_on_the_pixels(server):
    def cached(file):
        return chat(server, "Key", file, "What?").json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(picture(256, 256, seed=7)) < 16
    assert cached(picture(256, 256, "WEBP", seed=7, lossless=True)) > 64
    image, changed = Image.open(io.BytesIO(picture(256, 256, seed=7))), io.BytesIO()
    image.putpixel((255, 255), (1, 2, 3))
    image.save(changed, "PNG")
    assert cached(changed.getvalue()) < 16


def test_truncation_drops_whole_images_and_text_cannot_inject_image_tokens(vlm, server):
    parts = [picture(256, 256), picture(64, 64), "<image>"]
    tokens = chat(server, *parts, truncate_prompt_tokens=60).json()["prompt_token_ids"]
    assert tokens.count(vlm.model.config.image_token_id) == 4


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def huge_png(width=30000, height=20000):
    file = picture(8, 8)
    return file[:8] + png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + file[33:]


def test_a_pngs_text_is_not_unpacked_and_its_gamma_is_not_applied(server):
    def peak_megabytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) >> 10

    file = picture(64, 64)
    plain, before = scores(chat(server, file)), peak_megabytes()
    text = png_chunk(b"zTXt", b"note\0\0" + zlib.compress(b"a" * 7_000_000))
    noted = chat(server, file[:33] + text * 60 + png_chunk(b"gAMA", struct.pack(">I", 100_000)) + file[33:])
    assert peak_megabytes() < before + 100
    assert scores(noted) == plain


BAD = {
    "is not a PNG, JPEG or WebP": [picture(9, 9, "GIF")],
    "is a damaged PNG": [picture(99, 99)[:900]],
    "is a JPEG file that cannot be read": [picture(99, 99, "JPEG")[:1500]],
    "is a damaged WebP": [picture(99, 99, "WEBP")[:900]],
    "has 30000 by 20000 pixels": [huge_png()],
    "is not valid base64": [("data:image/png;base64,a*b",)],
    "is not a data:": [("screen.png",)],
    "has 21 images, but the limit": [picture(9, 9)] * 21,
    "prompt is too long": [picture(256, 256)] * 20,
}


@pytest.mark.parametrize("words", BAD)
def test_bad_images_are_named(server, words):
    reply = chat(server, *BAD[words])
    message = reply.json()["error"]["message"]
    assert reply.status_code == 400 and words in message, message
    assert len(BAD[words]) > 1 or message.startswith("messages[0].content[0].image_url.url")


def test_the_image_cache_is_isolated_by_cache_salt(vlm):
    def is_new(**fields):
        """Only new images count towards the limit on pixels, which the damaged ones just reach."""
        reply = chat(server, file, *(huge_png(8000, 8000) + bytes(n) for n in range(20)), **fields)
        assert reply.status_code == 400
        return "but the limit is 1280000000" in reply.text

    file = picture(64, 64)
    with vlm.serve() as server:
        assert chat(server, file, cache_salt="mine").status_code == 200
        assert [is_new(cache_salt="mine"), is_new(cache_salt="other"), is_new()] == [False, True, True]


def test_a_prompts_images_share_a_limit_of_pixels_and_one_of_bytes(vlm, tmp_path):
    with open(tmp_path / "padded.png", "wb") as padded:
        padded.write(picture(9, 9))
        padded.truncate(60 << 20)
    url = ((tmp_path / "padded.png").as_uri(),)
    with vlm.serve("--allowed-local-media-path", tmp_path) as server:
        # These are damaged past their headers, so none was decoded.
        reply = chat(server, *(huge_png(8000, 8000 - less) for less in range(21)))
        assert reply.status_code == 400 and "pixels, but the limit is 1280000000" in reply.text, reply.text
        assert chat(server, *[url] * 4).status_code == 200
        assert "256 MiB in all" in chat(server, *[url] * 5).text
        (tmp_path / "large.png").write_bytes(bytes((64 << 20) + 1))
        assert "limit of 64 MiB" in chat(server, ((tmp_path / "large.png").as_uri(),)).text


@contextlib.contextmanager
def hosting(file):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["Host"].split(":")[0], self.path))
            places = {"/near": "a.png", "/far": f"http://localhost:{self.server.server_port}/a.png"}
            self.send_response(302 if self.path in places else 200 if self.path == "/a.png" else 404)
            self.send_header("Location", places.get(self.path, ""))
            self.end_headers()
            self.wfile.write(file)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever).start()
        try:
            yield host.server_port, asked
        finally:
            host.shutdown()


def test_nothing_is_fetched_or_read_without_the_flags(server, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(9, 9))
    with hosting(picture(9, 9)) as (port, asked):
        assert (
            "not on a host in --allowed-media-domains"
            in chat(server, (f"http://127.0.0.1:{port}/a.png",)).text
        )
    assert not asked
    assert "has no --allowed-local-media-path" in chat(server, ((tmp_path / "a.png").as_uri(),)).text


def test_urls_and_files_come_only_from_where_the_operator_allows(vlm, tmp_path):
    file, allowed, other = picture(64, 64), tmp_path / "pictures", tmp_path / "pictures-2"
    for folder in (allowed, other):
        folder.mkdir()
        (folder / "a b.png").write_bytes(file)
    (allowed / "link.png").symlink_to(other / "a b.png")
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", f"{allowed}/"]
    with hosting(file) as (port, asked), vlm.serve(*flags) as server:
        for url in [
            f"http://127.0.0.1:{port}/a.png",
            f"HTTP://127.0.0.1:{port}/near",
            (allowed / "a b.png").as_uri(),
        ]:
            assert scores(chat(server, (url,))) == scores(chat(server, file))
        for url, words in [
            (f"http://localhost:{port}/a.png", "is not on a host"),
            (f"http://127.0.0.1@localhost:{port}/a.png", "is not on a host"),
            (f"http://127.0.0.1:{port}/far", "leads to a host"),
            (f"http://127.0.0.1:{port}/none", "status 404"),
            ((other / "a b.png").as_uri(), "is not a file under"),
            (f"{allowed.as_uri()}/%2E%2E/pictures-2/a%20b.png", "is not a file under"),
            ((allowed / "link.png").as_uri(), "is not a file under"),
        ]:
            reply = chat(server, (url,))
            assert reply.status_code == 400 and words in reply.text, reply.text
    assert {host for host, _ in asked} == {"127.0.0.1"}


def test_an_allowed_domain_reaches_a_private_address_only_if_that_is_allowed_too(vlm):
    with hosting(picture(9, 9)) as (port, asked):
        url = f"http://localhost:{port}/a.png"
        with vlm.serve("--allowed-media-domains", "localhost") as server:
            reply = chat(server, (url,))
            assert reply.status_code == 400 and "could not be fetched" in reply.text and not asked
            assert "127.0.0.1" not in reply.text and "private address 127.0.0.1" in server.log()
        with vlm.serve("--allowed-media-domains", "localhost", "127.0.0.0/8") as server:
            assert chat(server, (url,)).status_code == 200
            assert "is not on a host" in chat(server, (f"http://127.0.0.1:{port}/a.png",)).text


def test_flags_set_the_image_size_or_skip_the_vision_tower(vlm):
    with vlm.serve("--mm-processor-kwargs", '{"max_pixels": 9216}') as server:
        assert (
            chat(server, picture(256, 256)).json()["prompt_token_ids"].count(vlm.model.config.image_token_id)
            == 9
        )
    with vlm.serve("--language-model-only") as server:
        assert "[image omitted" in chat(server, picture(9, 9), return_prompt_text=True).json()["prompt_text"]


def test_a_broken_vision_tower_leaves_the_text_model_served(vlm, tmp_path):
    folder = shutil.copytree(vlm.folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["depth"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    with serve(folder) as server:
        assert "[image omitted" in chat(server, picture(9, 9), return_prompt_text=True).json()["prompt_text"]
        assert "takes no images, because the checkpoint has no tensor model.visual.blocks.2" in server.log()


def test_a_request_sets_its_images_size_within_the_servers_limit(vlm, server):
    file = picture(500, 230, seed=9)
    usual = chat(server, file, "What?")
    small = chat(server, file, "What?", mm_processor_kwargs={"max_pixels": 128 * 128})
    with mock.patch.object(
        vlm,
        "processor",
        functools.partial(vlm.processor, size={"shortest_edge": 64 * 64, "longest_edge": 128 * 128}),
    ):
        assert_matches(vlm, small, "{}What?", [file])
    assert small.json()["usage"]["prompt_tokens"] < usual.json()["usage"]["prompt_tokens"]
    hits = server.metric("vllm:mm_cache_hits_total")
    assert scores(chat(server, file, "What?")) == scores(usual)
    assert server.metric("vllm:mm_cache_hits_total") == hits + 1
    large = chat(server, file, mm_processor_kwargs={"max_pixels": 1024 * 1024})
    assert (large.status_code, large.json()["error"]["param"]) == (400, "mm_processor_kwargs")


def with_image(url, **members):
    part = {"type": "image_url", "image_url": {"url": url} if url else {}} | members
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def test_a_uuid_stands_for_the_image_that_last_came_with_it(server):
    first, second = data_url(picture(64, 64, seed=7)), data_url(picture(64, 96, seed=8))

    def ask(url, **fields):
        return chat(server, messages=with_image(url, uuid="harbour"), **fields)

    assert "uuid" in ask(None).json()["error"]["message"]
    for url in (first, second):
        assert scores(ask(url)) == scores(ask(None)) == scores(chat(server, messages=with_image(url)))
    assert ask(None, cache_salt="another").status_code == 400


def test_a_server_without_weights_renders_images_for_one_with_them(vlm, server, tmp_path):
    shutil.copytree(vlm.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    body = {
        "messages": with_image(data_url(picture(200, 96, seed=9))),
        "mm_processor_kwargs": {"max_pixels": 8192},
    }
    expected = chat(server, **body).json()
    body |= {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": True}
    with serve(tmp_path / "model", "--render-only", "--served-model-name", server.model) as renderer:
        request = renderer.post("/v1/chat/completions/render", **body)
        bare = renderer.post("/v1/chat/completions/render", **body, mm_payload="none")
        assert renderer.http.post("/v1/chat/completions", json=body).status_code == 404
    assert request["token_ids"] == expected["prompt_token_ids"] and bare["features"]["kwargs_data"] is None

    def generate(request, **changes):
        return server.http.post("/inference/v1/generate", json=request | changes)

    assert generate(bare).status_code == 400  # until that server has had the image with its hash
    for sent, mode in [(request, "tokens"), (request, "text"), (bare, "derender")]:
        found = [entry["logprob"] for entry in scores(generate(sent, output_mode=mode))]
        assert found == [entry["logprob"] for entry in expected["choices"][0]["logprobs"]["content"]]
    (place,) = request["features"]["mm_placeholders"]["image"]
    shorter = request["token_ids"][: place["offset"]] + request["token_ids"][place["offset"] + 1 :]
    assert f"of the {place['length'] - 1} tokens" in generate(request, token_ids=shorter).text
