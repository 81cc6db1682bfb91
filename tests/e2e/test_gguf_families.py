"""The families of support.families, in GGUF files that llama.cpp's converter wrote, against transformers."""

import json

import pytest
from support.families import MORE_VARIANTS
from support.llama_cpp import convert
from support.parity import assert_matches, edit_config
from support.tiny import write_checkpoint

CASES = {name: variant for name, variant in MORE_VARIANTS.items() if variant.gguf is not None}


def write_published_config(folder, variant):
    edit_config(folder, variant.publish)
    file = folder / "config.json"
    config = json.loads(file.read_text())
    del config["model_type"]  # or the converter would have transformers rewrite the keys
    if "sliding_window_size" in config:  # which does not count the token itself, as a GGUF file's window does
        config["sliding_window"] = config["sliding_window_size"] + 1
    file.write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder of NAME.gguf files, and transformers' model for each name."""
    root = tmp_path_factory.mktemp("gguf")
    models = {}
    for name, variant in CASES.items():
        models[name] = write_checkpoint(root / name, variant, **variant.gguf)
        if variant.converts_published_config:
            write_published_config(root / name, variant)
    convert([(root / name, root / f"{name}.gguf", *CASES[name].gguf_arguments) for name in CASES])
    return root, models


@pytest.mark.parametrize("name", CASES)
def test_converted_file(converted, name):
    root, models = converted
    assert_matches(root / f"{name}.gguf", models[name])
