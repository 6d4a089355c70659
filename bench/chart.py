"""Draws the README's chart from the tables of docs/benchmarks.md: python bench/chart.py"""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
OURS, PEER = "#1f6fb5", "#b4b9bf"
ROWS = [
    ("prefill", "prefill of 512"),
    ("decode", "one-sequence decode"),
    ("32 ragged", "32 ragged"),
    ("decode at 4,096", "decode at 4,096"),
]


class Bar(NamedTuple):
    label: str
    landmarks: tuple[str, ...]  # texts of the page that lead to its row, in order
    row: str  # how the row begins
    column: int = 0  # among the row's ratios


def cpu_bars(heading: str) -> list[Bar]:
    return [
        Bar(f"{model}, {short}", (heading, f"| *{model}"), row)
        for model in ("SmolLM2-135M", "Qwen3-0.6B", "mamba2-130m")
        for short, row in ROWS
    ]


PANELS = {
    "Two threads, AVX512-BF16\nagainst llama.cpp in 16 bits": cpu_bars("### With AVX512-BF16"),
    "Two threads, AVX2\nagainst llama.cpp in 16 bits": cpu_bars("### With AVX2"),
    "Two threads, AVX2\nagainst llama.cpp on its files": [
        Bar(f"{model}, {short}", ("## CPU, quantised files", f"| *{model}"), row)
        for size in ("SmolLM2-360M", "Qwen3-0.6B")
        for model in (f"{size}, Q8_0", f"{size}, Q4_K_M")
        for short, row in ROWS[:3]
    ],
    "16 cores, AMX and VNNI\nagainst llama.cpp on its files": [
        Bar(f"{size}, {recipe}, {short}", (f"| *Llama-3.1-8B, {recipe}",), row)
        for recipe in ("Q8_0", "Q4_K_M")
        for size, (short, row) in zip(("8B", "8B", "¼ of 8B"), ROWS, strict=False)
    ],
    "An H200, Llama-3.1-8B quantised\nagainst our bf16": [
        Bar(f"{scheme}, {row}", ("## GPU, quantised",), f"{row} ", column)
        for column, scheme in enumerate(("q8_0", "fp8", "q4_0", "mxfp4"))
        for row in ("prefill of 16 × 512", "decode of 1", "decode of 32")
    ],
    "An H100 or H200, against PyTorch\nor the library named": [
        *(
            Bar(f"{model}, {row}", ("## GPU, against PyTorch", f"| *{model}"), row)
            for model in ("Llama-3.1-8B", "mamba2-2.7b")
            for row in ("prefill, 16 × 512", "decode, 1 × 2,048", "decode, 64 × 2,048")
        ),
        *(
            Bar(f"cuDNN, {row}", ("## GPU, attention",), row)
            for row in ("causal, 1 × 8,192", "causal, 16 × 512", "decode, 1 × 32,768")
        ),
        *(
            Bar(f"mamba_ssm, {row}", ("## GPU, the Mamba2",), row)
            for row in ("scan of 1 × 8,192", "scan of 32 × 256", "update of 64")
        ),
    ],
}


def read_speed(page: str, bar: Bar) -> list[float]:
    """The bar's ratio: its median, least and most, which are equal after one round."""
    for landmark in (*bar.landmarks, f"\n| {bar.row}"):
        page = page[page.index(landmark) + 1 :]
    row = page.partition("\n")[0]
    ratio = re.findall(r"([\d.]+)×(?: \(([\d.]+)–([\d.]+)\))?", row)[bar.column]
    return [float(text or ratio[0]) for text in ratio]


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isobatch", "font.size": 9})
    figure, panels = plt.subplots(3, 2, figsize=(11, 10), layout="constrained")
    for axes, (title, bars) in zip(panels.flat, PANELS.items(), strict=True):
        for place, bar in enumerate(bars):
            speed, least, most = read_speed(page, bar)
            spread = [[speed - least], [most - speed]]
            axes.barh(place - 0.15, speed, 0.5, color=OURS, xerr=spread, error_kw={"lw": 0.8})
            axes.barh(place + 0.25, 1, 0.3, color=PEER)
            axes.text(most + 0.04, place - 0.15, f"{speed:.2f}×", va="center")
        axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.25)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed: isobatch in blue, the peer in grey", fontsize=9)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
