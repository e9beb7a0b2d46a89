"""What each package may import."""

import ast
from pathlib import Path

import pytest

import lowering

ROOT = Path(lowering.__file__).parent
TARGETS = {f"lowering.targets.{path.parent.name}" for path in ROOT.glob("targets/*/__init__.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


FORBIDDEN = {
    "**/*.py": {"accel_backend"},
    "*.py": TARGETS,
    "ir/*.py": {"lowering.targets", "lowering.passes", "lowering.rules", "torch.fx"},
    "passes/*.py": {"lowering.targets", "lowering.schedule", "lowering.rules", "torch.fx"},
    "schedule/**/*.py": {"lowering.targets", "lowering.loops", "lowering.rules", "torch.fx"},
    "loops/*.py": {"lowering.targets", "lowering.rules", "torch.fx"},
    "rules/*.py": TARGETS | {"torch.fx"},
    "patterns/*.py": TARGETS,
    **{
        f"targets/{own.rpartition('.')[2]}/**/*.py": (TARGETS - {own}) | {"torch.fx"}
        for own in sorted(TARGETS)
    },
}


@pytest.mark.parametrize("files", FORBIDDEN)
def test_imports(files):
    paths = list(ROOT.glob(files))
    assert paths
    for path in paths:
        found = [name for name in imports(path) if name.startswith(tuple(FORBIDDEN[files]))]
        assert not found, path
