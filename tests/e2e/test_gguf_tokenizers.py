"""The pre-tokenizers that GGUF files name, against llama.cpp's, which comes with the ggml of the tests."""

import json
import subprocess
import unicodedata

import gguf
import pytest
from support.llama_cpp import source_tree
from support.server import ROOT, serve
from support.tiny import write_checkpoint

PEER = (ROOT / "build" / "ggml").resolve().parent / "bin" / "llama-tokenize"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEER.exists(), reason="llama-tokenize is not installed"),
]

NAMES = [
    "refact",
    "lfm2",
    "glm4",
    "dbrx",
    "smaug-bpe",
    "seed-coder",
    "llama4",
    "minimax-m2",
    "kimi-k2",
    "deepseek-v3",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any-vocabulary")
    write_checkpoint(
        folder, "llama", vocab_size=131072, hidden_size=16, head_dim=16, tie_word_embeddings=True
    )
    return folder


def assert_same_tokens(model, file, text):
    command = [PEER, "-m", file, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    expected = json.loads(
        subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    )
    with serve(model, "--tokenizer", file) as server:
        assert server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == expected


@pytest.fixture(scope="module")
def vocabulary():
    return gguf.GGUFReader(source_tree() / "models" / "ggml-vocab-refact.gguf").fields


@pytest.mark.parametrize("name", NAMES)
def test_pre_tokenizer(model, vocabulary, tmp_path, name):
    """Any byte-level vocabulary shows where the text is split."""
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "refact")
    for key, field in vocabulary.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.ggml.pre")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    writer.add_tokenizer_pre(name)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    text = (source_tree() / "models" / "ggml-vocab-refact.gguf.inp").read_text()
    text += "self.value = f(x);\n\n  // it's 12345.67 a/b/\n文件.txt の名前はabc漢字"
    assert_same_tokens(model, tmp_path / "vocabulary.gguf", unicodedata.normalize("NFC", text))


def test_phi3_drops_white_space_after_its_markers(model):
    text = "<|user|>\nHello there<|end|>\n<|assistant|>\n Hi<|endoftext|>\nmore"
    assert_same_tokens(model, source_tree() / "models" / "ggml-vocab-phi-3.gguf", text)
