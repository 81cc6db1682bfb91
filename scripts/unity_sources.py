"""Groups the tracked C++ sources into unity files for clang-tidy, and prints the files to check.

Usage: unity_sources.py BUILD OUT. It writes the unity files and their compile_commands.json to OUT.

Nearly all of clang-tidy's time goes to the headers, which a unity file parses once for all its sources.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

MAX_SOURCES = 16
# clang-tidy is of another version than the compiler, so it cannot read the precompiled headers.
NOT_FLAGS = re.compile(r" -Winvalid-pch| -Xclang -include(-pch)? -Xclang \S*cmake_pch\S*| -o \S+ -c \S+$")
# The first name that a line at namespace scope declares. Members, as in `Cache::open(`, cannot collide.
DECLARED = re.compile(r"^(?!namespace|TEST)(?=\w)[^(={\n]*?(?<![:\w])(\w+)(?:\(|\[| =| ?\{| final| : )", re.M)

IMPORTED = re.compile(r"^using [\w:]+::(\w+);", re.M)


@dataclass
class Group:
    sources: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def grouped(sources: list[Path]) -> list[Group]:
    """Sources that declare the same name, as their anonymous namespaces allow, go into different groups."""
    groups: list[Group] = []
    for source in sources:
        text = source.read_text()
        names = {*DECLARED.findall(text), *IMPORTED.findall(text)}
        group = next((g for g in groups if len(g.sources) < MAX_SOURCES and not g.names & names), None)
        if group is None:
            groups.append(group := Group())
        group.sources.append(source)
        group.names |= names
    return groups


def main() -> None:
    build, out = (Path(argument).resolve() for argument in sys.argv[1:])
    left = {
        Path(name).resolve()
        for name in subprocess.check_output(["git", "ls-files", "*.cpp"], text=True).splitlines()
    }
    by_command: dict[str, list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        by_command[NOT_FLAGS.sub("", entry["command"])].append(Path(entry["file"]))

    entries: list[dict[str, str]] = []
    for command, sources in by_command.items():
        for group in grouped([source for source in sources if source in left]):
            # A lone source is checked in place, where a .clang-tidy of its own folder applies.
            file = group.sources[0] if len(group.sources) == 1 else out / f"unity_{len(entries)}.cpp"
            if len(group.sources) > 1:
                lines = (
                    f'#include "{source}"  // NOLINT(bugprone-suspicious-include)\n'
                    for source in group.sources
                )
                file.write_text("".join(lines))
            entries.append({"directory": str(build), "file": str(file), "command": f"{command} -c {file}"})
    (out / "compile_commands.json").write_text(json.dumps(entries))
    # What this configuration does not build, clang-tidy checks with the flags of the nearest file.
    unbuilt = left.difference(*by_command.values())
    print(*dict.fromkeys(entry["file"] for entry in entries), *sorted(unbuilt), sep="\n")


if __name__ == "__main__":
    main()
