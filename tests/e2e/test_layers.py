"""The table of layers in docs/architecture.md is true, and so are the rules below it."""

import re

import pytest
from support.server import ROOT

FLAG = r'"--[a-z][\w.-]*"'
READS_A_FLAG = re.compile(
    "|".join(
        [
            r'#include "cli/',
            r"\b(cli::|Settings\b|argv\b|program_invocation_name)",
            r"/proc/self/cmdline",
            r'"VLLM_\w+"',  # cli/ reads these as it reads flags
            rf"(\.|->)\w+\({FLAG}\)|\[{FLAG}\]|[=!]= {FLAG}",  # a lookup; a message may name a flag
        ]
    )
)


def sources(folder):
    return sorted(file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh"))


def matches(pattern, files):
    return [
        f"{file.relative_to(ROOT)}: {found[0]}"
        for file in files
        for found in re.finditer(pattern, re.sub(r"(?m)(^|\s)//.*", "", file.read_text()))
    ]


def outside(layer):
    return [file for file in sources("src") + sources("include") if ROOT / "src" / layer not in file.parents]


def test_each_layer_includes_only_what_its_row_names():
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([\w, ]+) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
    allowed = {layer: {layer, "sluice", *uses.split(", ")} for layer, uses in rows}
    assert set(allowed) == {folder.name for folder in (ROOT / "src").iterdir()}

    strays = [
        f"{file.relative_to(ROOT)} includes {used}"
        for layer, uses in allowed.items()
        if "all" not in uses
        for file in sources(f"src/{layer}")
        for used in re.findall(r'^#include "(\w+)/', file.read_text(), re.M)
        if used not in uses
    ]
    assert not strays

    layers = [layer for layer, _ in rows]
    upward = [
        (layer, used) for at, layer in enumerate(layers) for used in allowed[layer] if used in layers[:at]
    ]
    assert not upward


def test_public_headers_include_only_each_other_and_the_standard_library():
    assert sources("include")
    assert not matches(r'#include (?!"sluice/\w+\.h"|<\w+>).*', sources("include"))


def test_only_the_command_line_reads_a_flag():
    assert matches(READS_A_FLAG, sources("src/cli"))
    assert not matches(READS_A_FLAG, outside("cli"))


@pytest.mark.parametrize(
    "line",
    [
        '#include "cli/settings.h"',
        'options.integer("--max-num-seqs")',
        'flags->on("--enable-lora")',
        'given["--port"]',
        'if (argument == "--port")',
        'std::getenv("VLLM_API_KEY")',
        "void load(const Settings& settings);",
    ],
)
def test_each_way_to_read_a_flag_is_noticed(line):
    assert READS_A_FLAG.search(line)


def test_only_a_backend_names_the_cpu_backend():
    pattern = r'\bcpu::|#include "backends/cpu/'
    assert matches(pattern, sources("src/backends"))
    assert not matches(pattern, outside("backends"))
