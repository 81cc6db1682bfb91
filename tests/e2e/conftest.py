"""Shared fixtures. GPT-2 is always at hand; a mirror of the hub may refuse SmolLM2, whose tests then skip."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest
from support.server import GPT2, SMOLLM2, run

# PyTorch's and ggml's threads would spin at each barrier, which takes minutes while a core is busy elsewhere.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Mesa's software driver stands in for a Vulkan card. docs/ggml.md says why it is not the system's.
LAVAPIPE = Path.home() / f".cache/sluice-dev/lavapipe/share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"
os.environ.setdefault("VK_DRIVER_FILES", str(LAVAPIPE))

REFUSED = 3
# Anything else that a test needs is installed by `make test`, so its absence is a fault.
GOOD_REASONS_TO_SKIP = re.compile("the hub refused|no GPU|this CPU has no|needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail") and "slow" not in item.keywords
    if skipped and not GOOD_REASONS_TO_SKIP.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"a test may not skip for this: {report.longrepr[2]}"
    return report


def download(name):
    result = run("download", name)
    if result.returncode == REFUSED and name == SMOLLM2:
        pytest.skip(f"the hub refused {name}; set SLUICE_SMOLLM2 to a folder that holds it")
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


@pytest.fixture(scope="session")
def smollm2():
    folder = os.environ.get("SLUICE_SMOLLM2")
    return Path(folder) if folder else download(SMOLLM2)


@pytest.fixture(scope="session")
def gpt2():
    return download(GPT2)


@pytest.fixture(scope="session", params=["smollm2", "gpt2"])
def real_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode != 0:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", disk], check=True)
