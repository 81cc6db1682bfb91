"""Writes a folder, and an archive of it, that checks and times the CUDA backend with no network."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from make_kit import BUILD, copy_libraries
from support.emulator import build_flashinfer
from support.server import ROOT
from support.tiny import VARIANTS, write_checkpoint

MOST_BYTES = 64 << 20
PROGRAMS = ["sluice", "tests/cuda/cuda_test", "bench/cuda_step"]
SCRIPTS = ["bench/published.py", "tests/gpu/check.py", "tests/e2e/support/mixed_batches.py"]
SUPPORT = ["__init__.py", "cuda_driver.py", "flashinfer_kernels.py"]


def main(kit: Path) -> None:
    shutil.rmtree(kit, ignore_errors=True)
    shutil.copytree(ROOT / "tests/gpu/cuda", kit)
    (kit / "kit.mk").rename(kit / "Makefile")
    for program in PROGRAMS:
        subprocess.run(["strip", BUILD / program, "-o", kit / Path(program).name], check=True)
        copy_libraries(BUILD / program, kit / "lib")
    for script in SCRIPTS:
        shutil.copy(ROOT / script, kit)
    (kit / "support").mkdir()
    for module in SUPPORT:
        shutil.copy(ROOT / "tests/e2e/support" / module, kit / "support")
    for variant in VARIANTS:
        write_checkpoint(kit / "families" / variant, variant, torch.float16)
    build_flashinfer(kit)

    archive = Path(shutil.make_archive(str(kit), "gztar", kit.parent, kit.name))
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")
    if archive.stat().st_size > MOST_BYTES:
        sys.exit(f"The kit must stay under {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
