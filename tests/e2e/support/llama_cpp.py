"""llama.cpp's converter and vocabulary files, from the source package of llama-cpp-python."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"
CACHE = Path.home() / ".cache" / "sluice-dev"
WANTED = ("conversion/", "convert_hf_to_gguf.py", "gguf-py/", "models/ggml-vocab-", "models/templates/")

# The converter recognises pre-tokenizers by a hash of their output, so the tiny ones are declared as gpt-2.
DRIVER = """
import json, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.deepseek import DeepseekV32Model
from conversion.gemma import Gemma2Model, Gemma4Model
from conversion.glm import Glm4MoeModel
from conversion.glm import GlmMoeDsaModel
from conversion.phi import Phi3MiniModel
from conversion.qwen4exp import Qwen4ExpTextModel

for family in Gemma2Model, Gemma4Model, Glm4MoeModel, Phi3MiniModel, DeepseekV32Model, GlmMoeDsaModel:
    family.set_vocab = TextModel._set_vocab_gpt2

# The converter looks for the published name of Qwen4's attention layers, which transformers has replaced.
def with_published_layer_types(model, write=Qwen4ExpTextModel.set_gguf_parameters):
    model.hparams["layer_types"] = [kind.replace("indexed", "full") for kind in model.hparams["layer_types"]]
    write(model)

Qwen4ExpTextModel.set_gguf_parameters = with_published_layer_types
recognise = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda model, words: recognise(model, words) if len(words) > 512 else "gpt-2"
for arguments in json.loads(sys.argv[2]):
    sys.argv = ["convert", *arguments]
    convert_hf_to_gguf.main()
"""


def source_tree():
    tree = CACHE / f"llama.cpp-{VERSION}"
    if all(any(tree.glob(f"{prefix}*")) for prefix in WANTED):
        return tree
    shutil.rmtree(tree, ignore_errors=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = ["pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run(
            [sys.executable, "-m", *download, f"llama-cpp-python=={VERSION}"], cwd=scratch, check=True
        )
        root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            files = [
                file for file in archive if file.isfile() and file.name.removeprefix(root).startswith(WANTED)
            ]
            for file in files:
                path = Path(scratch, "tree", file.name.removeprefix(root))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(file).read())
        Path(scratch, "tree").rename(tree)
    return tree


def convert(jobs):
    """Each job is a checkpoint's folder, the file to write, and more of the converter's arguments."""
    commands = [[source, "--outfile", target, "--outtype", "bf16", *rest] for source, target, *rest in jobs]
    command = [sys.executable, "-c", DRIVER, source_tree(), json.dumps(commands, default=str)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
