"""Finds a kernel's main loop in its machine code or its PTX: the shortest one with most of its `mma`."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

SASS_LINE = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);", re.M)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    target: int | None  # the index that a branch goes to
    is_conditional: bool


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    code: list[Instruction]

    def loop(self) -> range:
        loops = [
            range(x.target, at + 1)
            for at, x in enumerate(self.code)
            if x.target is not None and x.target <= at
        ]
        # Code that ptxas has moved out of line jumps back too, but no path leads to it through such a range.
        loops = [loop for loop in loops if self.usual_path(loop)]
        return main_loop(loops, [at for at, x in enumerate(self.code) if x.opcode == "HMMA"])

    def count(self, *opcodes: str, within: Iterable[int] | None = None) -> int:
        return sum(
            self.code[at].opcode in opcodes for at in (range(len(self.code)) if within is None else within)
        )

    def usual_path(self, loop: range) -> int:
        """The fewest instructions in a turn of the loop that does all of its products and its `cp.async`.

        That leaves out what most turns skip, such as masking, and what a model may lack: a soft cap.
        """
        best = {loop.start: (0, 0, 0)}
        for at in loop:
            if at not in best:
                continue
            instruction, (products, copies, length) = self.code[at], best[at]
            score = (
                products + (instruction.opcode == "HMMA"),
                copies + (instruction.opcode == "LDGSTS"),
                length - 1,
            )
            following = [at + 1] if instruction.target is None or instruction.is_conditional else []
            if instruction.target is not None and instruction.target in loop:
                following.append(instruction.target if instruction.target > at else loop.stop)
            for successor in following:
                best[successor] = max(best.get(successor, score), score)
        return -best[loop.stop][2] if loop[-1] in best else 0


def main_loop(loops: list[range], products: list[int]) -> range:
    """Empty if no loop has a product."""

    def rank(loop: range) -> tuple[int, int]:
        return sum(at in loop for at in products), -len(loop)

    return max([range(0), *loops], key=rank)


def compile_kernels(tools: Path, ptx: Path, architecture: int) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        subprocess.run([tools / "ptxas", f"-arch=sm_{architecture}", ptx, "-o", cubin], check=True)
        command = [str(tools / "cuobjdump"), "-sass", "-res-usage", str(cubin)]
        listing = subprocess.check_output(command, text=True, env={"PATH": str(tools)})
    registers = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", listing))
    _, *parts = re.split(r"Function : (\w+)", listing)
    return [
        Kernel(name, int(registers[name]), [instruction_of(*line[1:]) for line in SASS_LINE.findall(code)])
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    ]


def instruction_of(guard: str, opcode: str, operands: str) -> Instruction:
    """Every instruction has 16 bytes. A branch may also have a predicate among its operands."""
    target = int(operands.split()[-1], 16) // 16 if opcode == "BRA" else None
    return Instruction(opcode, target, bool(guard) or "," in operands)


def ptx_loops(ptx: Path) -> dict[str, range]:
    """The lines of each kernel's main loop."""
    loops: dict[str, tuple[list[range], list[int]]] = {}
    labels: dict[str, int] = {}
    for number, line in enumerate(ptx.read_text().splitlines(), 1):
        if found := re.search(r"\.entry (\w+)", line):
            branches, products = loops[found[1]] = [], []
        elif line.startswith("$L"):
            labels[line.rstrip(":")] = number
        elif (found := re.search(r"bra(?:\.uni)?\s+(\S+);", line)) and found[1] in labels:
            branches.append(range(labels[found[1]], number + 1))
        elif "mma.sync" in line:
            products.append(number)
    return {name: main_loop(*parts) for name, parts in loops.items()}
