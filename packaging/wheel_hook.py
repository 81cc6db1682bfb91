"""Builds the library, the program and the extension module when pip builds the wheel."""

import importlib.metadata
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import nanobind
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


# The number of type parameters differs between the releases of hatchling that pip may choose.
class BuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        staged = Path(self.root, "build", "wheel", "staged")
        python = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
        install = ["cmake", "--install", "build", "--strip", "--prefix", str(staged)]
        for command in [
            ["scripts/setup", "python"],
            ["make"],
            ["cmake", "--preset", "release", *python],
            ["cmake", "--build", "build", "--target", "_core"],
            install,
            [*install, "--component", "python"],
        ]:
            subprocess.run(command, cwd=self.root, check=True)
        for pattern in ["bin/sluice", "lib*/libsluice.so.*", "_core.*.so"]:
            (file,) = staged.glob(pattern)
            build_data["force_include"][str(file)] = f"sluice/{file.relative_to(staged)}"
        # auditwheel goes on to copy in the libraries that libsluice needs.
        (library,) = staged.glob("lib*/libsluice.so.*")
        notices = staged / "THIRD-PARTY-NOTICES"
        with notices.open("w") as output:
            subprocess.run(
                ["packaging/notices", "build", str(library)], cwd=self.root, check=True, stdout=output
            )
            for text in importlib.metadata.files("nanobind") or []:
                if text.name == "LICENSE":
                    output.write(f"\n==== nanobind: {text}\n\n{text.read_text()}")
        build_data["extra_metadata"][str(notices)] = notices.name
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
