"""Whisper on real weights, against transformers."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from support.server import serve, wait_for
from support.tiny import PASSAGE
from support.voices import RATE, WHISPER, encoded, features, speak

ROUTE = "/v1/audio/transcriptions"
SENTENCE = "The water comes in twice a day, and the people go home in the evening."
HARD_TO_HEAR = "Neap tides lull."
AUDIO_ROWS = 1500
ID3_TAG = b"ID3\x03\0\0\0\0\x01\x02" + bytes(130)
GERMAN = "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen in die Stadt."


@pytest.fixture(scope="module")
def server():
    with serve(WHISPER, "--max-audio-seconds", 120) as server:
        yield server


class Reference:
    def __init__(self):
        self.processor = transformers.AutoProcessor.from_pretrained(WHISPER)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def generate(self, samples, **options):
        return self.model.generate(features(self.processor, samples), **options)

    def decode(self, tokens):
        return self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def text(self, samples, **options):
        return self.decode(self.generate(samples, **options)[0])


@pytest.fixture(scope="module")
def reference():
    return Reference()


@pytest.fixture(scope="module")
def short():
    return speak(SENTENCE)


@pytest.fixture(scope="module")
def long():
    samples = speak(" ".join(PASSAGE.split()[:200]))
    assert len(samples) > 60 * RATE
    return samples


def send(server, file, route=ROUTE, **fields):
    return server.http.post(route, files={"file": ("sound", file)}, data=fields)


def transcribe(server, file, route=ROUTE, **fields):
    reply = send(server, file, route, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json() if "json" in reply.headers["content-type"] else reply.text


def test_the_transcript_is_that_of_transformers(server, reference, short):
    reply = server.openai.audio.transcriptions.create(model=WHISPER, file=("a.wav", encoded(short)))
    assert reply.text == reference.text(short) and "in the evening" in reply.text
    assert reply.usage.seconds == -(-len(short) // RATE)
    assert transcribe(server, encoded(short), response_format="text") == reply.text.strip() + "\n"


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_16", 8000, 1),
        ("WAVEX", "PCM_24", 96000, 6),
        ("FLAC", "PCM_16", 44100, 2),
        ("MP3", "MPEG_LAYER_III", 44100, 2),
        ("OGG", "VORBIS", 22050, 1),
        ("OGG", "OPUS", 48000, 2),
    ],
)
def test_formats_rates_and_channels(server, reference, kind, subtype, rate, channels):
    voice = speak(SENTENCE, rate=rate)
    tracks = np.zeros((len(voice), channels), np.float32)
    tracks[:, channels // 2] = voice
    file = encoded(tracks, rate, kind, subtype)
    samples = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].mean(1)
    text = transcribe(server, file)["text"]
    assert text == reference.text(soxr.resample(samples, rate, RATE)) and "evening" in text


def test_language_translation_and_prompt(server, reference, short):
    german = speak(GERMAN, "de")
    file = encoded(german)
    assert transcribe(server, file, response_format="verbose_json")["language"] == "de"
    texts = [
        transcribe(server, file)["text"],
        transcribe(server, file, language="EN-gb")["text"],
        transcribe(server, file, "/v1/audio/translations")["text"],
    ]
    options = [{}, {"language": "en"}, {"task": "translate"}]
    assert texts == [reference.text(german, **each) for each in options] and texts[0] not in texts[1:]

    prompt = "all of this is in small letters and has no commas"
    prompted = transcribe(server, encoded(short), prompt=prompt, language="en")["text"]
    ids = reference.processor.get_prompt_ids(prompt, return_tensors="pt")
    assert prompted == reference.text(short, prompt_ids=ids, language="en") != reference.text(short)


def test_long_audio_has_the_segments_of_transformers(server, reference, long):
    expected = reference.generate(long, return_timestamps=True, return_segments=True)["segments"][0]
    reply = transcribe(server, encoded(long), response_format="verbose_json")
    segments = reply["segments"]
    assert [(s["start"], s["end"], s["text"]) for s in segments] == [
        (round(float(s["start"]), 2), round(float(s["end"]), 2), reference.decode(s["tokens"]))
        for s in expected
    ]
    assert len({segment["seek"] for segment in segments}) >= 3
    assert reply["duration"] == len(long) / RATE
    assert reply["text"] == "".join(s["text"] for s in segments) == transcribe(server, encoded(long))["text"]

    for kind, head, cue in [
        ("srt", "", r"\d+\n(.+) --> (.+)\n(.+)\n\n"),
        ("vtt", "WEBVTT\n\n", r"(.+) --> (.+)\n(.+)\n\n"),
    ]:
        text = transcribe(server, encoded(long), response_format=kind)
        point = "," if kind == "srt" else "."
        clock = [
            tuple(
                f"00:{s[key] // 60:02.0f}:{s[key] % 60:06.3f}".replace(".", point) for key in ("start", "end")
            )
            + (s["text"].strip(),)
            for s in segments
        ]
        assert re.findall(cue, text) == clock and re.sub(cue, "", text) == head


def test_scores_match_transformers(server, reference, short):
    (segment, *_) = transcribe(server, encoded(short), response_format="verbose_json")["segments"]
    options = {"return_timestamps": True, "force_unique_generate_call": True}
    result = reference.generate(short, return_dict_in_generate=True, output_scores=True, **options)
    scores = torch.cat(list(result["scores"])).log_softmax(-1)
    assert segment["avg_logprob"] == pytest.approx(scores.max(-1).values.mean().item(), abs=2e-3)
    start = result["sequences"][:, :1]
    first = reference.model(features(reference.processor, short), decoder_input_ids=start).logits[0, 0]
    no_speech = first.softmax(-1)[reference.model.generation_config.no_timestamps_token_id - 1].item()
    assert segment["no_speech_prob"] == pytest.approx(no_speech, rel=0.01)


def test_streamed_deltas_equal_the_whole_transcript(server, short, long):
    for samples in (short, long[: 35 * RATE]):
        file = encoded(samples)
        *deltas, done = server.openai.audio.transcriptions.create(model=WHISPER, file=file, stream=True)
        assert len(deltas) > 1 and done.type == "transcript.text.done"
        assert "".join(event.delta for event in deltas) == done.text == transcribe(server, file)["text"]
    lines = transcribe(server, encoded(short), stream="True", stream_include_usage=1, max_completion_tokens=3)
    *chunks, usage = [json.loads(line[6:]) for line in lines.split("\n\n")[:-2]]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == chunks[-1]["text"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length" and usage["usage"]["completion_tokens"] == 3


def test_continuous_usage_and_a_beam_of_one(server, short):
    fields = {"stream": 1, "stream_include_usage": 1, "stream_continuous_usage_stats": 1}
    lines = transcribe(
        server, encoded(short), **fields, max_completion_tokens=3, use_beam_search=1, temperature=2
    )
    chunks = [json.loads(line[6:]) for line in lines.split("\n\n")[:-2]]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3, 3]
    assert chunks[-2]["text"] == transcribe(server, encoded(short), max_completion_tokens=3)["text"]


def test_beam_search_is_that_of_transformers(server, reference):
    samples = speak(HARD_TO_HEAR)
    file, fields = encoded(samples), {"use_beam_search": 1, "n": 2, "response_format": "json"}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: transcribe(server, file, **fields)["text"], range(2))
    assert first == second == reference.text(samples, num_beams=2) != reference.text(samples)


def test_beams_share_one_pass_of_the_encoder_and_no_bit_changes(server):
    file = encoded(speak(HARD_TO_HEAR))
    fields = {"use_beam_search": 1, "n": 2, "response_format": "verbose_json", "max_completion_tokens": 4}

    def reply_and_windows(server):
        before = server.metric("sluice:prompt_tokens_computed_total")
        reply = transcribe(server, file, **fields)
        return reply, (server.metric("sluice:prompt_tokens_computed_total") - before) // AUDIO_ROWS

    with serve(WHISPER, "--no-enable-prefix-caching") as uncached:
        expected, windows = reply_and_windows(uncached)
    assert windows > 4 and expected["segments"]
    assert reply_and_windows(server) == reply_and_windows(server) == (expected, 1)


def test_beam_search_keeps_the_language_and_the_timestamps(server):
    file, fields = encoded(speak(GERMAN, "de")), {"response_format": "verbose_json"}
    greedy = transcribe(server, file, **fields)
    best = transcribe(server, file, **fields, use_beam_search=1, n=2)
    assert best["language"] == greedy["language"] == "de"
    assert best["segments"][0]["no_speech_prob"] == greedy["segments"][0]["no_speech_prob"]
    assert 0 <= best["segments"][0]["start"] < best["segments"][0]["end"] <= 30


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"use_beam_search": 1, "n": 9}, "n"),
        ({"use_beam_search": 1, "n": 2, "repetition_penalty": 2}, "repetition_penalty"),
    ],
)
def test_what_beam_search_cannot_do_is_refused(server, short, fields, param):
    assert send(server, encoded(short), **fields).json()["error"]["param"] == param


def test_transcription_is_batch_invariant_and_a_client_may_disconnect(server, short, long):
    files = [encoded(short), encoded(short[RATE:]), encoded(long[: 9 * RATE])]
    alone = [transcribe(server, file, response_format="verbose_json") for file in files]
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda file: transcribe(server, file, response_format="verbose_json"), files))
            == alone
        )
    before = server.metric("vllm:request_success_total", "abort")
    with server.http.stream("POST", ROUTE, files={"file": encoded(long)}, data={"stream": "true"}):
        pass
    wait_for(lambda: server.metric("vllm:request_success_total", "abort") == before + 1)


def test_an_mp3_may_begin_with_a_tag(server, short):
    file = encoded(short, kind="MP3", subtype="MPEG_LAYER_III")
    assert transcribe(server, ID3_TAG + file)["text"] == transcribe(server, file)["text"] != ""


def damaged_flac():
    file = encoded(speak(SENTENCE), kind="FLAC", subtype="PCM_16")
    return file[:20000] + bytes(3000) + file[23000:]


@pytest.mark.parametrize(
    ("make", "fields", "words"),
    [
        (lambda: b"", {}, "file is damaged, or is not wav"),
        (lambda: PASSAGE.encode(), {}, "file is damaged, or is not wav"),
        (lambda: encoded(np.zeros(99), kind="AIFF"), {}, "is not wav"),
        (lambda: ID3_TAG + encoded(np.zeros(99), kind="AU"), {}, "is not wav"),
        (lambda: encoded(np.zeros(999), subtype="GSM610"), {}, "file is encoded as GSM 6.10"),
        (damaged_flac, {}, "file is damaged after"),
        (lambda: encoded(np.zeros(0)), {}, "file holds no sound"),
        (lambda: encoded(np.full(9, np.nan)), {}, "holds the sample"),
        (lambda: encoded(np.zeros(9), 5), {}, "has 5 samples a second"),
        # The length is in the message, so it came from the header.
        (
            lambda: encoded(np.zeros(8000 * 500), 8000, "FLAC", "PCM_16")[:300],
            {},
            "500 seconds, but the limit",
        ),
        (bytes, {"language": "xx"}, 'zh, but is "xx"'),
        (bytes, {"temperature": "warm"}, 'temperature must be a number from 0 to 2, but is "warm"'),
        (bytes, {"response_format": "pdf"}, "one of json, text"),
        (bytes, {"response_format": "srt", "stream": "true"}, "json or text with stream"),
        (bytes, {"timestamp_granularities[]": "word"}, 'segment, but is "word"'),
    ],
)
def test_bad_input_is_named(server, make, fields, words):
    reply = send(server, make(), **fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text


def test_a_penalty_changes_the_transcript(server, short):
    plain = transcribe(server, encoded(short), language="en")["text"]
    repetitive = transcribe(
        server, encoded(short), language="en", frequency_penalty=-2, max_completion_tokens=40
    )
    assert repetitive["text"] != plain


def test_forms_and_other_routes(server, short):
    head = b'note\r\n--x y\r\ncontent-disposition: form-data; filename="a; name=b"; NAME=file\r\n\r\n'
    body = head + encoded(short) + b"\r\n--x y--"
    headers = {"content-type": 'Multipart/Form-Data; Boundary="x y"'}
    assert server.http.post(ROUTE, content=body, headers=headers).json() == transcribe(server, encoded(short))
    assert "cut off" in server.http.post(ROUTE, content=body[:-9], headers=headers).text
    assert "must be multipart/form-data" in server.http.post(ROUTE, json={}).text
    assert "file is required" in server.http.post(ROUTE, files={"sound": b"a"}).text
    assert f"It serves {ROUTE}" in server.http.post("/v1/completions", json={"prompt": "a"}).text


def in_container(samples, kind, codec, **options):
    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=options) as container:
        track = container.add_stream(codec, rate=48000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        container.mux(track.encode(frame) + track.encode())
    return file.getvalue()


def without_sizes(samples, size):
    wav = encoded(samples, subtype="PCM_16")
    at = wav.index(b"data") + 4
    return wav[:4] + size + wav[8:at] + size + wav[at + 4 :]


RECORDINGS = {
    "webm as a browser records it": lambda samples: in_container(samples, "webm", "libopus", live="1"),
    "m4a": lambda samples: in_container(samples, "ipod", "aac"),
    "wav with sizes of 0": lambda samples: without_sizes(samples, bytes(4)),
    "wav with the largest sizes": lambda samples: without_sizes(samples, b"\xff" * 4),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings_of_browsers_phones_and_pipes(server, name):
    def heard(file):
        fields = {"response_format": "verbose_json", "language": "en", "max_completion_tokens": 4}
        reply = server.http.post(ROUTE, files={"file": file}, data=fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    samples = speak("The water comes in twice a day.")
    file = RECORDINGS[name](samples)
    if name.startswith("wav"):
        plain = encoded(samples, subtype="PCM_16")
    else:
        with av.open(io.BytesIO(file)) as container:
            plain = encoded(np.hstack([frame.to_ndarray() for frame in container.decode()]).T, 48000)
    found, expected = heard(file), heard(plain)
    assert found["text"] == expected["text"] != ""
    assert found["duration"] == pytest.approx(len(samples) / RATE, abs=0.1)
    assert found["segments"][0]["avg_logprob"] == pytest.approx(
        expected["segments"][0]["avg_logprob"], abs=0.05
    )
    assert server.http.post(ROUTE, files={"file": file[:30]}).status_code == 400
