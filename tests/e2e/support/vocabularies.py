"""Folders with a tokenizer and no weights: Gemma 4's and gpt-oss's real ones, and a tiny one."""

import base64
import json
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from support.llama_cpp import CACHE, source_tree

TIKTOKEN_CRATE = "0.12.1"
O200K_WORDS = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
HARMONY_TOKENS = {
    199998: "startoftext",
    199999: "endoftext",
    200002: "return",
    200003: "constrain",
    200005: "channel",
    200006: "start",
    200007: "end",
    200008: "message",
    200012: "call",
}


def save(tokenizer, folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def is_saved(folder):
    return (folder / "tokenizer_config.json").exists()


def bytes_only(folder, added=()):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *added])
    return save(tokenizer, folder, bos_token="<s>", eos_token="</s>")


def gguf_array(data, name):
    """An array of strings or of 32-bit integers. The gguf package takes a minute over a large vocabulary."""
    key = f"tokenizer.ggml.{name}".encode()
    at = data.index(key) + len(key)
    _, item_type, count = struct.unpack_from("<IIQ", data, at)
    at += 16
    if item_type != 8:
        return struct.unpack_from(f"<{count}i", data, at)
    strings = []
    for _ in range(count):
        start = at + 8
        at = start + int.from_bytes(data[at:start], "little")
        strings.append(data[start:at].decode())
    return strings


def gemma4():
    folder = CACHE / "vocabularies" / "gemma4"
    if is_saved(folder):
        return folder
    data = (source_tree() / "models" / "ggml-vocab-gemma-4.gguf").read_bytes()
    pieces, kinds, merges = (gguf_array(data, name) for name in ("tokens", "token_type", "merges"))
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    markers = (3, 4)  # control and user-defined
    tokenizer.add_special_tokens(
        [piece for piece, kind in zip(pieces, kinds, strict=True) if kind in markers]
    )
    return save(tokenizer, folder, bos_token="<bos>", eos_token="<eos>")


def o200k_file():
    """Also tells openai-harmony where the file is, which would otherwise download it."""
    file = CACHE / "vocabularies" / "o200k_base.tiktoken"
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(file.parent)
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        manifest = '[package]\nname = "o200k"\n[lib]\npath = "lib.rs"\n'
        manifest += f'[dependencies]\ntiktoken-rs = "={TIKTOKEN_CRATE}"\n'
        Path(scratch, "Cargo.toml").write_text(manifest)
        listing = subprocess.check_output(["cargo", "metadata", "--quiet", "--format-version=1"], cwd=scratch)
    crate = next(package for package in json.loads(listing)["packages"] if package["name"] == "tiktoken-rs")
    shutil.copy(Path(crate["manifest_path"]).parent / "assets" / file.name, file)
    return file


def gpt_oss():
    folder = CACHE / "vocabularies" / "gpt-oss"
    if is_saved(folder):
        return folder
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    letters = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    lines = (line.split() for line in o200k_file().read_text().splitlines())
    ranks = {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in lines}
    splits = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    merges = sorted(splits, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(O200K_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    names = [HARMONY_TOKENS.get(id, f"reserved_{id}") for id in range(len(ranks), 200018)]
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", normalized=False) for name in names])
    return save(tokenizer, folder, eos_token="<|return|>", chat_template="{# <|channel|> <|message|> #}")
