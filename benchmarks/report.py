"""Results as plain data, and how they print."""

from dataclasses import dataclass, field
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text

# Results go to stdout and progress to stderr, so that the tables can be piped into a file.
results = rich.console.Console(width=200, markup=False, highlight=False)
log = rich.console.Console(stderr=True, markup=False, highlight=False, log_path=False).log


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    def print(self) -> None:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        table = rich.table.Table(*columns, box=rich.box.MARKDOWN)
        for row in self.rows:
            table.add_row(*(rich.text.Text(cell(row.get(column))) for column in columns))
        results.print(self.title, table)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
