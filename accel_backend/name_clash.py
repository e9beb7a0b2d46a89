"""accel's compiler is the top-level package `lowering`, a name that a user's module may have too.

Importing this module checks that the name leads to ours.
"""

import importlib.util
import sys
from pathlib import Path


def _check() -> None:
    imported = sys.modules.get("lowering")
    spec = getattr(imported, "__spec__", None) if imported else importlib.util.find_spec("lowering")
    found = spec and (spec.origin or ", ".join(spec.submodule_search_locations or ()))
    ours = Path(__file__).resolve().parents[1] / "lowering" / "__init__.py"
    if (spec or imported) and Path(found or "").resolve() != ours:
        raise ImportError(
            f"the module named 'lowering' at {found or imported} shadows accel's own package of "
            f"that name at {ours.parent}: rename it, or take its folder off sys.path",
            name="lowering",
        )


_check()
