"""Each package gives a program that works away from the checkout."""

import shutil
import subprocess
import venv

import pytest
from support import server
from support.server import GPT2, ROOT

DIST = ROOT / "build" / "dist"
GGML = ROOT / "build" / "ggml"
PROMPT = "The Eiffel Tower stands in the city of"
SCRIPT = """import sys
from sluice import LLM, SamplingParams
llm = LLM(sys.argv[1])
question = [{"role": "user", "content": "What is the capital of France?"}]
print(llm.chat(question, SamplingParams(temperature=0))[0].outputs[0].text)
"""


def call(*command, cwd=ROOT):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def newest(pattern):
    return max(DIST.glob(pattern), key=lambda file: file.stat().st_mtime)


def megabytes(folder):
    return sum(file.lstat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def uses_an_installed_ggml():
    """Mesa's software driver stands in for a GPU, but it is too slow to run the model."""
    env = {"SLUICE_GGML": "", "CONDA_PREFIX": str(GGML.resolve().parent), "GGML_VK_VISIBLE_DEVICES": "0"}
    assert "--device auto takes Vulkan0" in server.run("devices", env=env).stdout
    flags = ["--device", "ggml-cpu", "--max-model-len", 64, "--kv-cache-memory-bytes", "32M"]
    with server.serve(GPT2, *flags, env=env) as running:
        assert "on ggml-cpu through ggml" in running.log()
        reply = running.post("/v1/completions", prompt=PROMPT, temperature=0, max_tokens=1)
        assert "Paris" in reply["choices"][0]["text"]


@pytest.fixture
def answers(tmp_path, monkeypatch):
    def check(program):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(server, "SLUICE", program)
        with server.serve(GPT2) as running:
            reply = running.post("/v1/completions", prompt=PROMPT, temperature=0)
            assert "Paris" in reply["choices"][0]["text"]
        if GGML.exists():
            uses_an_installed_ggml()

    return check


def pip_install(source, environment):
    venv.create(environment, with_pip=True)
    call(environment / "bin" / "pip", "install", source, cwd=environment)


def answers_in_python(environment, model):
    script = environment / "script.py"
    script.write_text(SCRIPT)
    assert "Paris" in call(environment / "bin" / "python", script, model, cwd=environment)
    script.write_text(SCRIPT.replace("from sluice", "from vllm"))
    assert "Paris" in call(environment / "bin" / "python", "-m", "sluice", script, model, cwd=environment)


def test_cmake_install(tmp_path, answers):
    call("cmake", "--install", "build", "--prefix", tmp_path)
    assert megabytes(tmp_path) < 50
    assert "complete" in (tmp_path / "share/bash-completion/completions/sluice").read_text()
    assert (tmp_path / "share/man/man1/sluice.1").read_text().startswith(".TH")
    assert "Apache License" in (tmp_path / "share/doc/sluice/LICENSE").read_text()
    notices = (tmp_path / "share/doc/sluice/THIRD-PARTY-NOTICES").read_text()
    assert all(f"==== {name}" in notices for name in ("llguidance", "marked", "libboost"))
    answers(tmp_path / "bin" / "sluice")


def test_the_example_builds_against_the_installed_library(tmp_path, smollm2):
    call("cmake", "--install", "build", "--prefix", tmp_path / "prefix")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    # With another compiler than the library's, as users will have.
    options = [f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}", "-DCMAKE_CXX_COMPILER=g++"]
    call("cmake", "-S", "examples", "-B", "out", "-G", "Ninja", *options, cwd=tmp_path)
    call("cmake", "--build", "out", cwd=tmp_path)
    program = tmp_path / "out" / "generate"
    assert str(ROOT) not in call("ldd", program) + (tmp_path / "out" / "build.ninja").read_text()
    assert "Paris" in call(program, smollm2, cwd=tmp_path)

    refused = subprocess.run([program, tmp_path / "absent"], capture_output=True, text=True)
    assert refused.returncode == 1 and "absent" in refused.stderr


def test_deb(tmp_path, answers):
    call("make", "deb")
    assert "libcurl4" in call("dpkg-deb", "--field", newest("*.deb"), "Depends")
    call("dpkg-deb", "--raw-extract", newest("*.deb"), tmp_path / "deb")
    assert (tmp_path / "deb/usr/lib/systemd/system/sluice.service").exists()
    assert "/usr/share/sluice/sluice.yaml" in (tmp_path / "deb/DEBIAN/postinst").read_text()
    assert (tmp_path / "deb/usr/share/sluice/sluice.yaml").exists()
    answers(tmp_path / "deb" / "usr" / "bin" / "sluice")


def test_wheel(tmp_path, answers, smollm2):
    call("make", "wheel")
    pip_install(newest("*-cp310-abi3-*manylinux_2_34*.whl"), tmp_path / "venv")
    parts = list(tmp_path.glob("venv/lib/*/site-packages/sluice*"))
    assert sum(megabytes(part) for part in parts) < 50
    (notices,) = tmp_path.glob("venv/lib/*/site-packages/sluice-*/extra_metadata/THIRD-PARTY-NOTICES")
    assert "==== libcurl" in notices.read_text() and "==== nanobind" in notices.read_text()
    (program,) = tmp_path.glob("venv/lib/*/site-packages/sluice/bin/sluice")
    libraries = [line.split() for line in call("ldd", program).splitlines() if "=>" in line]
    from_system = {
        name.split(".")[0] for name, _, path, *_ in libraries if not path.startswith(str(tmp_path))
    }
    assert from_system <= {"libc", "libm", "libresolv", "libgcc_s", "libstdc++", "libz"}
    answers(tmp_path / "venv" / "bin" / "sluice")
    answers_in_python(tmp_path / "venv", smollm2)


@pytest.mark.slow
def test_pip_install_from_git(tmp_path, answers, smollm2):
    pip_install(f"git+{ROOT.as_uri()}", tmp_path / "venv")
    answers(tmp_path / "venv" / "bin" / "sluice")
    answers_in_python(tmp_path / "venv", smollm2)
