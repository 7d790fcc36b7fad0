"""What the architecture page and the API reference promise about the package itself."""

import ast
import inspect
import re
from pathlib import Path

import jaxridge as ridge
import jaxridge.plot
import jaxridge.sklearn

ROOT = Path(__file__).parents[1]


def imports(module):
    for node in ast.walk(ast.parse((ROOT / "jaxridge" / f"{module}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "jaxridge":
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jaxridge."):
            yield node.module.removeprefix("jaxridge.")


def test_modules_import_only_those_listed_before_them():
    layers = re.findall(r"^\| \d+\..*?\|(.*?)\|", (ROOT / "docs/architecture.md").read_text(), re.M)
    order = re.findall(r"`(\w+)`", "".join(layers))
    assert sorted([*order, "__init__"]) == sorted(x.stem for x in ROOT.glob("jaxridge/*.py"))
    for place, module in enumerate(order):
        assert set(imports(module)) <= set(order[:place]), module


def documented():
    """Public names, and the members of public classes that the reference mentions."""
    reference = (ROOT / "docs/api.md").read_text()
    for module in (ridge, ridge.models, jaxridge.plot, jaxridge.sklearn):
        for name in set(module.__all__) - {"models"}:
            yield name, (thing := getattr(module, name))
            for owner in inspect.getmro(thing) if inspect.isclass(thing) else ():
                for member in vars(owner) if owner.__module__.startswith("jaxridge") else ():
                    value = getattr(owner, member)
                    is_code = callable(value) or isinstance(value, property)
                    if is_code and re.search(rf"\.{member}\b", reference):
                        yield f"{owner.__name__}.{member}", value


def test_every_public_docstring_has_an_example():
    assert sorted({name for name, x in documented() if ">>>" not in (x.__doc__ or "")}) == []
