"""The Python package's public names and parameters, read from its source."""

import ast
from collections.abc import Iterator
from pathlib import Path


def facts(package: Path) -> set[str]:
    """The facts of each name in the `__all__` of a public module."""
    found = set()
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        parts = parts[:-1] if path.stem == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            for name in _exported(path):
                found |= set(_describe(".".join([*parts, name]), _definition(path, name)))
    return found


def _exported(module: Path) -> list[str]:
    for node in ast.parse(module.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return list(ast.literal_eval(node.value))
    return []


def _definition(module: Path, name: str) -> ast.AST | None:
    """Follows relative imports. The last definition wins, as it does over overloads."""
    for node in reversed(ast.parse(module.read_text()).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            source = module.parents[node.level - 1].joinpath(*node.module.split("."))
            files = (source / "__init__.py", source.with_suffix(".py"), source.with_suffix(".pyi"))
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _definition(next(filter(Path.exists, files)), alias.name)
    return None


def _describe(path: str, node: ast.AST | None) -> Iterator[str]:
    yield f"{path} exists"
    if isinstance(node, ast.FunctionDef):
        yield from _parameters(path, node.args)
    if isinstance(node, ast.ClassDef):
        members = {
            member.name: member for member in node.body if isinstance(member, ast.FunctionDef)
        }
        for name, member in members.items():
            if not name.startswith("_") or name.endswith("__"):
                yield from _describe(f"{path}.{name}", member)


def _parameters(path: str, args: ast.arguments) -> Iterator[str]:
    """A new parameter changes none of these, if it is optional and follows the positional ones."""
    positional = args.posonlyargs + args.args
    undefined = [None] * (len(positional) - len(args.defaults))
    defaults = [*undefined, *args.defaults, *args.kw_defaults]
    required = []
    for parameter, default in zip(positional + args.kwonlyargs, defaults, strict=True):
        if default is None:
            required.append(parameter.arg)
        else:
            yield f"{path} default of {parameter.arg} = {ast.unparse(default)}"
    yield f"{path} requires = ({', '.join(required)})"
    yield from (f"{path} position {index} = {arg.arg}" for index, arg in enumerate(positional))
    yield from (f"{path} keyword {arg.arg}" for arg in args.args + args.kwonlyargs)
