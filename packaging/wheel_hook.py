"""Builds the program when pip builds the wheel, and makes it the wheel's one script."""

import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


# The number of type parameters differs between the releases of hatchling that pip may choose.
class ProgramHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        staged = Path(self.root, "build", "wheel")
        subprocess.run(["make"], cwd=self.root, check=True)
        subprocess.run(
            ["cmake", "--install", "build", "--strip", "--prefix", staged], cwd=self.root, check=True
        )
        build_data["shared_scripts"][str(staged / "bin" / "sluice")] = "sluice"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
