"""The charts of the manual."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

PEER_COLORS = {"inductor": "#c9ccd1", "onnxruntime": "#969ca5", "openvino": "#5d646f"}
MARKERS = {"bfloat16": "o", "int8": "s", "int4": "^"}
OWN_COLORS = ["#e8590c", "#f6a96b", "#1c7ed6", "#8fc3f0", "#2f9e44", "#96d6a0"]


def draw_speed(rows: list[dict[str, Any]], machine: dict[str, Any], path: Path) -> None:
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
    _save(figure, path)


def draw_precision(rows: list[dict[str, Any]], machine: dict[str, Any], path: Path) -> None:
    """A panel of speed against error for each workload, from the rows of the precision suite."""
    rows = [row for row in rows if row["contender"] != "fxlower"]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharex=True, sharey=True, squeeze=False)[0]
    for workload, axes in zip(workloads, panels, strict=True):
        for row in (row for row in rows if row["workload"] == workload):
            tool, precision, *calibrated = words = row["contender"].split("+")
            color = OWN_COLORS[0] if tool == "fxlower" else PEER_COLORS.get(tool, "#8fc3f0")
            style = {"marker": MARKERS[precision], "edgecolor": color, "facecolor": "none" if calibrated else color}
            axes.scatter(row["RMS error"], row["x exact"], 60, label=", ".join(words), **style)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fxlower, exact")
        axes.set(title=workload, xscale="log", xlabel="relative RMS error")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="speed over exact", ylim=(0, None))
    figure.suptitle(f"Up and left is better. {machine['threads']} threads, {machine['cpu']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    _save(figure, path)


CHARTS = {"inference": (draw_speed, "eager"), "precision": (draw_precision, "fxlower")}
"""For each suite that has one, what draws it and the contender that it needs."""


def _save(figure: Figure, path: Path) -> None:
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxlower"}):
        figure.savefig(path, dpi=130)
