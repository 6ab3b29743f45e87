"""The chart of the README: speed over eager, by workload."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

PEER_COLORS = {"inductor": "#c9ccd1", "onnxruntime": "#969ca5", "openvino": "#5d646f"}
OWN_COLORS = ["#e8590c", "#f6a96b", "#1c7ed6", "#8fc3f0", "#2f9e44", "#96d6a0"]


def draw(rows: list[dict[str, Any]], machine: dict[str, Any], path: Path) -> None:
    """One group of bars for each workload, from the rows of the inference suite."""
    rows = [row for row in rows if row["contender"] != "eager"]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    contenders = list(dict.fromkeys(row["contender"] for row in rows))
    own = [contender for contender in contenders if contender not in PEER_COLORS]
    colors = PEER_COLORS | {name: OWN_COLORS[index % len(OWN_COLORS)] for index, name in enumerate(own)}

    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(contenders)
    for index, contender in enumerate(contenders):
        mine = [row for row in rows if row["contender"] == contender]
        places = [workloads.index(row["workload"]) - 0.42 + (index + 0.5) * width for row in mine]
        bars = axes.bar(places, [row["x eager"] for row in mine], width, label=contender, color=colors[contender])
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="eager")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("speed over eager (higher is better)")
    axes.set_title(f"float32 inference, {machine['threads']} threads, {machine['cpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(contenders) + 1, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxlower"}):
        figure.savefig(path, dpi=130)
