"""Turns measured rates into a Markdown table and a plot."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

OURS = "sluice"
VLLM = "vLLM"


@dataclass
class Row:
    """One kind of work on one model. Rates are tokens a second."""

    model: str
    work: str
    limit: float = 0
    rates: dict[str, list[float]] = field(default_factory=dict)  # by engine, one for each round

    def median(self, engine: str) -> float:
        return statistics.median(self.rates.get(engine) or [0])

    def fastest_peer(self) -> float:
        return max((self.median(engine) for engine in self.rates if engine != OURS), default=0)


def rounded(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}"


def table(rows: list[Row], engines: list[str]) -> str:
    def cell(row: Row, engine: str) -> str:
        rate = row.median(engine)
        return f"{rounded(rate)} ({rate / row.limit:.0%})" if rate else "-"

    def ratios(row: Row) -> list[str]:
        peers = [row.fastest_peer(), *([row.median(VLLM)] if VLLM in engines else [])]
        return [f"**{row.median(OURS) / peer:.2f}x**" if peer else "-" for peer in peers]

    header = ["Model", "Work", "Ratio", *([f"To {VLLM}"] if VLLM in engines else []), *engines, "Limit"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append(
            [row.model, row.work, *ratios(row), *(cell(row, name) for name in engines), rounded(row.limit)]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(rows: list[Row], engines: list[str], file: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(engines)
    for index, engine in enumerate(engines):
        places = [line - 0.4 + (index + 0.5) * height for line in range(len(rows))]
        shares = [100 * row.median(engine) / row.limit for row in rows]
        bars = axes.barh(places, shares, height, label=engine)
        labels = [rounded(row.median(engine)) if row.median(engine) else "" for row in rows]
        axes.bar_label(bars, labels, padding=2, fontsize=6)
    axes.set_yticks(range(len(rows)), [f"{row.model}: {row.work}" for row in rows], fontsize=8)
    axes.set(
        xlabel="% of this machine's limit; labels are tokens/s", xlim=(0, 105), ylim=(len(rows) - 0.5, -0.5)
    )
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    figure.savefig(file, dpi=110)
