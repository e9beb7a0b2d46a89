"""The one way in which Jinja is set up to print source code."""

from functools import cache

import jinja2


@cache
def environment(package: str, autoescape: bool = False) -> jinja2.Environment:
    """For the folder `templates` of a package. A tag on a line of its own leaves no trace."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        autoescape=autoescape,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
