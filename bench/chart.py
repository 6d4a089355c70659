"""Draws the README's chart from the tables of docs/benchmarks.md: python bench/chart.py"""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
OURS, PEER = "#1f6fb5", "#b4b9bf"


class Bar(NamedTuple):
    label: str
    after: str  # the text of the page that its row comes after
    row: str  # how the row begins


PANELS = {
    "Two CPU threads, against llama.cpp in 16 bits": [
        Bar(f"{model}, {short}", f"| *{model}", row)
        for model in ("SmolLM2-135M", "Qwen3-0.6B", "mamba2-130m")
        for short, row in (
            ("prefill", "prefill of 512"),
            ("decode", "one-sequence decode"),
            ("32 ragged", "32 ragged"),
            ("decode at 4,096", "decode at 4,096"),
        )
    ],
    "An H100, against the peer named": [
        Bar("Llama-8B prefill (transformers)", "Llama-3.1-8B's prefill", "16 × 512"),
        Bar("attention, 1 × 8,192 (cuDNN)", "## GPU, attention", "causal, 1 × 8,192"),
        Bar("attention, 16 × 512 (cuDNN)", "## GPU, attention", "causal, 16 × 512"),
        Bar("decode, 64 × 2,048 (cuDNN)", "## GPU, attention", "decode, 64 × 2,048"),
        Bar("decode, 1 × 32,768 (cuDNN)", "## GPU, attention", "decode, 1 × 32,768"),
        Bar("scan, 1 × 8,192 (mamba_ssm)", "## GPU, the Mamba2", "scan of 1 × 8,192"),
        Bar("scan, 32 × 256 (mamba_ssm)", "## GPU, the Mamba2", "scan of 32 × 256"),
        Bar("update of 64 (mamba_ssm)", "## GPU, the Mamba2", "update of 64"),
    ],
}


def read_speed(page: str, bar: Bar) -> list[float]:
    """The row's first ratio: its median, least and most."""
    row = page[page.index(f"\n| {bar.row}", page.index(bar.after)) + 1 :].partition("\n")[0]
    return [float(text) for text in re.findall(r"([\d.]+)× \(([\d.]+)–([\d.]+)\)", row)[0]]


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isobatch", "font.size": 9})
    figure, panels = plt.subplots(1, len(PANELS), figsize=(10, 3.8), layout="constrained")
    for axes, (title, bars) in zip(panels, PANELS.items(), strict=True):
        for place, bar in enumerate(bars):
            speed, least, most = read_speed(page, bar)
            spread = [[speed - least], [most - speed]]
            axes.barh(place - 0.15, speed, 0.5, color=OURS, xerr=spread, error_kw={"lw": 0.8})
            axes.barh(place + 0.25, 1, 0.3, color=PEER)
            axes.text(most + 0.04, place - 0.15, f"{speed:.2f}×", va="center")
        axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("speed: isobatch in blue, the peer in grey")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
