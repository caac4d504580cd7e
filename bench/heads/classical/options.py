"""Checks of the values in `head_options`."""

import math
from collections.abc import Collection

from .... import UserError


def check_positive(**options: float) -> None:
    for name, value in options.items():
        if not 0 < value < math.inf:
            raise UserError(f"head_options.{name}={value} is not valid. Give a number above 0.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError.unknown(f"head_options.{name}", value, choices)
