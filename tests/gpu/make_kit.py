"""Writes a folder in which `make test-gpu` needs no network, no build tools and no Python package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from support.server import GPT2, ROOT, SMOLLM2, run
from support.tiny import VARIANTS, write_checkpoint

BUILD = ROOT / "build"
# The GPU's driver is built against the machine's own.
RUN_TIME = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s|cuda)\.so")


def copy_libraries(program: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    listed = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    for name, path in re.findall(r"(\S+) => (/\S+)", listed):
        if not RUN_TIME.match(name):
            shutil.copy(path, folder / name)


def model_to_measure() -> Path:
    """A mirror of the hub may refuse SmolLM2."""
    result = run("download", SMOLLM2)
    if result.returncode != 0:
        result = run("download", GPT2, check=True)
    return Path(result.stdout.strip())


def main(kit: Path) -> None:
    libraries = [file for file in (BUILD / "ggml").glob("libggml*") if re.search(r"\.so\.\d+$", file.name)]
    if not libraries:
        sys.exit("The build found no ggml: see docs/gpu.md")
    shutil.rmtree(kit, ignore_errors=True)
    kit.mkdir()
    for program in ("sluice", "ggml_test"):
        shutil.copy(BUILD / program, kit)
        copy_libraries(BUILD / program, kit / "lib")
    prefix = (BUILD / "ggml").resolve().parent
    modules = [file for part in ("bin", "lib") for file in prefix.glob(f"{part}/libggml-*.so")]
    for library in libraries + [module for module in modules if not module.is_symlink()]:
        copy_libraries(library, kit / "ggml")
        shutil.copy(library, kit / "ggml")

    for variant in VARIANTS:
        write_checkpoint(kit / "families" / variant, variant, torch.float16)
    shutil.copytree(model_to_measure(), kit / "model")
    shutil.copy(ROOT / "tests/e2e/support/mixed_batches.py", kit)
    shutil.copy(ROOT / "tests/gpu/check.py", kit)
    shutil.copy(ROOT / "tests/gpu/kit.mk", kit / "Makefile")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
