"""Time fxlower beside its peers."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks import chart, contenders, machine
from benchmarks.report import results
from benchmarks.suites import SUITES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["inference"], help=f"all, or any of: {', '.join(SUITES)}")
    parser.add_argument("-w", "--workloads", nargs="+", metavar="NAME", help="default: the suite's own")
    parser.add_argument(
        "-c",
        "--contenders",
        nargs="+",
        metavar="NAME",
        type=contenders.validated,
        help=f"{', '.join(contenders.BASES)}, or fxlower with any of +{' +'.join(contenders.MODIFIERS)}",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the inference or precision suite here (.svg or .png)"
    )
    arguments = parser.parse_args()

    if arguments.suites == ["all"]:
        arguments.suites = list(SUITES)
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"unknown suite {name!r}; choose from all, {', '.join(SUITES)}")
        if unknown := set(arguments.workloads or ()) - set(SUITES[name].accepts):
            parser.error(
                f"{name} has no workload {min(unknown)!r}; it has: {', '.join(SUITES[name].accepts) or 'none'}"
            )
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.chart:
        if len(arguments.suites) != 1 or arguments.suites[0] not in chart.CHARTS:
            parser.error(f"--chart needs one suite: {' or '.join(chart.CHARTS)}")
        _, baseline = chart.CHARTS[arguments.suites[0]]
        if baseline not in (arguments.contenders or [baseline]):
            parser.error(f"--chart needs {baseline} among the contenders")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    report = {"machine": machine.describe()}
    results.print(", ".join(f"{key} {value}" for key, value in report["machine"].items()), end="\n\n")
    for name in arguments.suites:
        suite = SUITES[name]
        tables = suite.run(
            arguments.contenders or suite.contenders, arguments.workloads or suite.workloads, arguments.rounds
        )
        for table in tables:
            table.print()
        report[name] = [dataclasses.asdict(table) for table in tables]
        if arguments.json:  # After every suite, so that an interrupted run keeps what it has.
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
        if arguments.chart:
            draw, _ = chart.CHARTS[name]
            draw(tables[0].rows, report["machine"], arguments.chart)


if __name__ == "__main__":
    main()
