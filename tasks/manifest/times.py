"""Parses a table's time columns into seconds."""

import polars as pl

from .tables import refuse

_CLOCK = r"^(?:(?<hours>\d+):)?(?<minutes>\d+):(?<seconds>[0-5]\d(?:\.\d+)?)$"
NO_VALUE = r"^(?i:na|nan|)$"  # as R and numpy write an empty cell


def with_seconds(table: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Read text columns of `83.5`, `83,5`, `1:23.5` or `0:01:23.5`; empty cells become null."""
    for name in names:
        cell = pl.lit(table[name].str.strip_chars())
        if table[name].str.contains(".", literal=True).any():
            refuse(
                table.filter(cell.str.contains(r"^[1-9]\d{0,2},\d{3}$")),
                f"'{name}' has decimal points, so this comma may mark thousands or decimals",
                "Write every time with a decimal point and no thousands separator.",
                show=name,
            )
        seconds = _seconds(
            table[name].str.strip_chars().str.replace(",", ".").str.replace(" ?s(ecs?)?$", "")
        )
        valid = (seconds.is_finite() & (seconds >= 0)).fill_null(False)
        refuse(
            table.filter(~cell.str.contains(NO_VALUE) & ~pl.lit(valid)),
            f"'{name}' is not a time",
            "Write seconds such as 83.5, or minutes and seconds such as 1:23.5.",
            show=name,
        )
        table = table.with_columns(seconds.fill_nan(None))
    return table


def _seconds(text: pl.Series) -> pl.Series:
    plain = text.cast(pl.Float64, strict=False)
    if not text.str.contains(":", literal=True).any():
        return plain
    clock = text.str.extract_groups(_CLOCK).struct.unnest().cast(pl.Float64, strict=False)
    seconds = 3600 * clock["hours"].fill_null(0) + 60 * clock["minutes"] + clock["seconds"]
    # Rounded, so that 1:23.45 is the very number that 83.45 is.
    return plain.fill_null(seconds.round(9))
