"""Only `torch_api/` and `drop_in.py` import torch's private modules or read its private names."""

import ast
import re
from pathlib import Path

import firesteel

PRIVATE = re.compile(
    r"^torch(\.\w+)*\.(_[a-zA-Z]|experimental\b)"  # a private module or name
    r"|\.(_schema|_cdata|_base|fake_mode)$"
    r"|\.node\.(_?expr|hint|shape_env|pytype)$"  # the inside of a symbolic scalar
)
SUSPECT = re.compile(r"_[a-zA-Z]|experimental|fake_mode|expr|hint|shape_env|pytype")
# The platform lies below `torch_api/`, and asks for the path of the library whose symbols it looks up.
ALLOWED = {"platform/posix.py: torch._C"}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) and SUSPECT.match(node.attr) else []
        for name in names:
            if PRIVATE.search(name) and not name.startswith(("torch.ops.", "self._base")):
                yield name


def test_the_search_finds_each_kind_of_use():
    lines = ["import torch._refs", "from torch import _C", "torch._check(x)", "op._schema", "size.node.expr"]
    assert [len(list(private_uses(line))) for line in lines] == [1] * len(lines)


def test_private_torch_api_stays_in_its_folder():
    root = Path(firesteel.__file__).parent
    files = [path for path in root.rglob("*.py") if "torch_api" not in path.parts and path.name != "drop_in.py"]
    assert {f"{path.relative_to(root)}: {use}" for path in files for use in private_uses(path.read_text())} <= ALLOWED
