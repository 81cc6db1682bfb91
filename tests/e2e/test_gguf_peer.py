"""Files that llama.cpp quantized, against llama.cpp itself. LLAMA_CPP_BIN is its programs' folder."""

import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support.llama_cpp import convert
from support.parity import perplexity, prompt_logprobs
from support.server import serve
from support.tiny import PASSAGE, write_checkpoint

PROGRAMS = os.environ.get("LLAMA_CPP_BIN")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAMS, reason="LLAMA_CPP_BIN is not set")]

# Prose that every Debian system has. Over less, rounding alone moves a perplexity by more than the bound.
LONG_TEXT = Path("/usr/share/common-licenses/GPL-3")
CONTEXT = 256


def run(program, *arguments):
    result = subprocess.run(
        [Path(PROGRAMS, program), *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout + result.stderr


def peer_scores(file, text, chunks):
    """llama-perplexity's output, its chunks of tokens, and the logprobs of each chunk's second half."""
    record = file.with_suffix(".logits")
    output = run(
        "llama-perplexity",
        "-m",
        file,
        "-f",
        text,
        "-c",
        CONTEXT,
        "-b",
        CONTEXT,
        "--chunks",
        chunks,
        "--kl-divergence-base",
        record,
    )
    _, vocabulary, count = np.fromfile(record, np.int32, 3, offset=8)
    tokens = np.fromfile(record, np.int32, count * CONTEXT, offset=20).reshape(count, CONTEXT)
    # Each position has a step and a floor, then a count of steps for each token.
    position = np.dtype([("step", "f4"), ("floor", "f4"), ("steps", "u2", (vocabulary + 1) // 2 * 2)])
    rows = np.memmap(record, position, "r", offset=20 + tokens.nbytes)
    chosen = rows["steps"][range(len(rows)), tokens[:, CONTEXT // 2 + 1 :].ravel()]
    record.unlink()
    return output, tokens.tolist(), torch.tensor(chosen * rows["step"] + rows["floor"])


def own_scores(file, text, chunks, *flags):
    with serve(file, "--max-model-len", CONTEXT + 1, *flags) as server:
        assert server.post("/tokenize", prompt=text.read_text()[:2000])["tokens"][:CONTEXT] == chunks[0]
        return torch.cat([prompt_logprobs(server, tokens)[CONTEXT // 2 :] for tokens in chunks])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("peer")
    write_checkpoint(root / "random", "qwen3", hidden_size=512, intermediate_size=1024)
    convert([(root / "random", root / "random.gguf")])
    (root / "passage.txt").write_text(PASSAGE)
    return root


@pytest.fixture(scope="module")
def real_file(real_model, tmp_path_factory):
    file = tmp_path_factory.mktemp("real") / "model.gguf"
    convert([(real_model, file)])
    return file


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q4_K_M"])
def test_perplexity_of_real_weights(real_file, tmp_path, kind):
    file = tmp_path / "model.gguf"
    run("llama-quantize", real_file, file, kind)
    output, chunks, _ = peer_scores(file, LONG_TEXT, 24)
    expected = float(re.search(r"\[24\]([\d.]+)", output)[1])
    found = perplexity(own_scores(file, LONG_TEXT, chunks))
    file.unlink()
    print(f"perplexity {found:.4f}, llama.cpp's {expected:.4f}")
    assert found == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_logprobs_of_a_random_model(sources, tmp_path, kind):
    file = tmp_path / "model.gguf"
    forced = ["--tensor-type", f"weight={kind}", "--token-embedding-type", kind]
    run("llama-quantize", *forced, sources / "random.gguf", file, "Q4_0")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {"F32", kind}
    text = sources / "passage.txt"
    _, chunks, peer = peer_scores(file, text, 2)
    exact = own_scores(file, text, chunks, "--dtype", "float32")
    rounded = own_scores(file, text, chunks)
    peer_error, own_error = ((scores - exact).abs().mean() for scores in (peer, rounded))
    print(f"mean distance from f32: llama.cpp {peer_error:.4f}, sluice {own_error:.4f}")
    # Both round activations to int8, which is the only allowed difference. A misread type gives about 1.
    assert peer_error < 0.05
    assert own_error < 1.2 * peer_error
