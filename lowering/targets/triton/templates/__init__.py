"""The Jinja templates: one for the module, and macros for the steps of each kind of stage."""

from functools import cache
from typing import Any

import jinja2

from lowering.targets.triton.expressions import TYPES

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
ENVIRONMENT.globals["TYPES"] = TYPES


@cache
def macros(template: str) -> Any:
    return ENVIRONMENT.get_template(f"{template}.jinja").module
