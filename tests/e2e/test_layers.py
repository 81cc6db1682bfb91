"""The table of layers in docs/architecture.md is true."""

import re

from support.server import ROOT


def test_each_layer_includes_only_what_its_row_names():
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([\w, ]+) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
    allowed = {layer: {layer, *uses.split(", ")} for layer, uses in rows}
    assert set(allowed) == {folder.name for folder in (ROOT / "src").iterdir()}

    strays = [
        f"{file.relative_to(ROOT)} includes {used}"
        for layer, uses in allowed.items()
        if "all" not in uses
        for file in (ROOT / "src" / layer).rglob("*.[ch]*")
        for used in re.findall(r'^#include "(\w+)/', file.read_text(), re.M)
        if used not in uses
    ]
    assert not strays
