"""--help, the man page and the shell completions, which all come from the tables of flags."""

import subprocess

import pytest
from support.server import run


def test_the_help_of_serve_fits_a_screen_and_names_real_flags(tmp_path):
    (tmp_path / "models.yaml").write_text("chat: some/model")
    text = run("serve", "--help").stdout
    lines = text.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    for line in lines:
        if line.startswith("  sluice serve") and "--config" not in line:
            assert run(*line.split()[1:], "--dry-run", cwd=tmp_path).returncode == 0, line
        if line.startswith("  --"):
            flag = line.split()[0].strip(",")
            assert f"\n  {flag}" in "\n" + run("serve", "--help=" + flag).stdout


def test_help_shows_a_group_or_the_flags_with_a_word():
    group = run("serve", "--help=LoRA").stdout
    assert "--lora-modules" in group and "--port" not in group
    found = run("serve", "--help=max_loras").stdout
    assert found.startswith("  --max-loras") and "No effect." in found
    missing = run("serve", "--help=harbour")
    assert missing.returncode == 2 and '"harbour"' in missing.stderr


def test_the_man_page_has_each_command_and_flag():
    page = run("man").stdout.replace("\\-", "-")
    assert page.startswith(".TH SLUICE 1")
    for words in (
        "sluice serve MODEL",
        "sluice bench serve",
        "--kv-cache-dtype {auto, bfloat16",
        "Default: 8000.",
    ):
        assert words in page
    assert page.count("--max-model-len SIZE") == 1


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("se", ["serve"]),
        ("serve some/model --max-model", ["--max-model-len"]),
        ("serve --scheduling-policy p", ["priority"]),
        ("parse --dial", ["--dialect"]),
        ("serve ./", []),
    ],
)
def test_bash_completes_commands_flags_and_choices(typed, offered):
    script = run("completion", "bash").stdout
    script += (
        f'COMP_WORDS=(sluice {typed}); COMP_CWORD={len(typed.split())}; _sluice; echo "${{COMPREPLY[@]}}"'
    )
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == offered
