"""Prints the package's public names, a line for each thing that a caller may rely on.

It reads the source, so it needs neither the library nor PyTorch. A signature has only the required parameters, and each
optional one has a line of its own: then a compatible change only adds lines.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent

# Only the package makes these, so their constructors are not public.
MADE_BY_THE_PACKAGE = {"tutti.Comm", "tutti.Op", "tutti.Request", "tutti.transfer.Grant", "tutti.transfer.Region"}

# Only vLLM calls the methods of this, and they change with its interface.
NAME_ONLY = {"tutti.vllm.TuttiConnector"}


def statements(path: Path) -> list[ast.stmt]:
    return ast.parse(path.read_text()).body


def exported(path: Path) -> list[str]:
    for node in statements(path):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return list(ast.literal_eval(node.value))
    raise LookupError(f"{path} is public, and has no __all__")


def definition(path: Path, name: str) -> ast.ClassDef | ast.FunctionDef:
    for node in statements(path):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level and any(each.name == name for each in node.names):
            return definition(path.parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py", name)
    raise LookupError(f"{path} has no class or function {name}")


def of_function(name: str, node: ast.FunctionDef) -> Iterator[str]:
    if "property" in map(ast.unparse, node.decorator_list):
        yield name
        return
    given = node.args
    positional = [each.arg for each in given.posonlyargs + given.args if each.arg != "self"]
    first_optional = len(positional) - len(given.defaults)
    required = positional[:first_optional] + ([f"*{given.vararg.arg}"] if given.vararg else [])
    for at, value in enumerate(given.defaults, first_optional):
        yield f"{name} takes {positional[at]}={ast.unparse(value)} at {at}"
    for keyword, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        if default is None:
            required.append(f"{keyword.arg}=")
        else:
            yield f"{name} takes {keyword.arg}={ast.unparse(default)}"
    yield f"{name}({', '.join(required)})"


def of_class(name: str, node: ast.ClassDef) -> Iterator[str]:
    yield f"{name} is a class"
    if name in NAME_ONLY:
        return
    bases = [ast.unparse(base) for base in node.bases]
    yield from (f"{name} extends {base}" for base in bases)
    is_record = "NamedTuple" in bases or any("dataclass" in ast.unparse(each) for each in node.decorator_list)
    if is_record:
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        for at, field in enumerate(fields):
            default = f"={ast.unparse(field.value)}" if field.value else ""
            yield f"{name} has {ast.unparse(field.target)}{default} at {at}"
        yield f"{name}({', '.join(ast.unparse(field.target) for field in fields if not field.value)})"
    for member in node.body:
        if not isinstance(member, ast.FunctionDef):
            yield from () if is_record else attributes(name, member, "")
            continue
        yield from attributes(name, member, "self.")
        if member.name == "__init__":
            yield from () if name in MADE_BY_THE_PACKAGE else of_function(name, member)
        elif member.name.endswith("__"):
            yield f"{name}.{member.name}"
        elif not member.name.startswith("_"):
            yield from of_function(f"{name}.{member.name}", member)


def attributes(name: str, member: ast.stmt, prefix: str) -> Iterator[str]:
    for node in ast.walk(member):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            target = ast.unparse(node)
            if target.startswith(prefix) and not (attribute := target.removeprefix(prefix)).startswith("_"):
                yield f"{name}.{attribute}"


def surface() -> Iterator[str]:
    for path in ROOT.glob("tutti/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" in module:
            continue
        for name in exported(path):
            node, full_name = definition(path, name), f"{module}.{name}"
            yield from of_class(full_name, node) if isinstance(node, ast.ClassDef) else of_function(full_name, node)


if __name__ == "__main__":
    print(*surface(), sep="\n")
