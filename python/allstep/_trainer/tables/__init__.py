"""data.format = "table": converts tables into the arrays that the trainer maps."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from allstep._trainer.tables.cache import convert
from allstep._trainer.tables.request import Request
from allstep._trainer.task import InputError


def _require_extra() -> None:
    if missing := [name for name in ("duckdb", "pyarrow") if find_spec(name) is None]:
        raise InputError(
            f"tables need allstep's extra `tables`; run `{sys.executable} -m pip install "
            f"{' '.join(missing)}`"
        )


def convert_table(fields: dict[str, Any], cache: Path) -> dict[str, Any]:
    _require_extra()
    return convert(Request(**fields), cache)


def suggest_table_job(file: Path, label: str, decimal: str) -> str:
    _require_extra()
    from allstep._trainer.tables.suggest import suggest

    return suggest(file, label, decimal)
