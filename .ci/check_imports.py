"""Checks that each crate's imports point one way, in the order that layers.txt gives."""

import graphlib
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
USE = re.compile(r"^ *(pub(?:\([^)]*\))? )?use (\w+::[^;]+);", re.MULTILINE)
INLINE_PATH = re.compile(r"(?<![\w:])(?<!\(in )(?:crate|super)(?:::\w+)+")
ModulePath = tuple[str, ...]


@cache
def code(file: Path) -> str:
    """The file without its comments and its tests, which may name anything."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ {", file.read_text())[0])


def expand(tree: str) -> Iterator[tuple[str, ModulePath]]:
    """Each name that a `use` binds, with its path."""
    prefixes: list[list[str]] = [[]]
    for item, mark in re.findall(r"([^{},]*)([{},]|$)", tree):
        path, _, alias = item.strip().partition(" as ")
        parts = prefixes[-1] + [part for part in path.split("::") if part and part != "self"]
        if mark == "{":
            prefixes.append(parts)
        elif path:
            yield alias or parts[-1], tuple(parts)
        if mark == "}":
            prefixes.pop()


def file_of(source: Path, module: ModulePath) -> Path | None:
    folder = source.joinpath(*module)
    files = [folder / "mod.rs", folder.with_suffix(".rs")] if module else [source / "lib.rs"]
    return next((file for file in files if file.is_file()), None)


def definition(file: Path, path: ModulePath, may_pass_root: bool = False) -> Path | None:
    """The file that defines `path`, through any re-exports. `None` for another crate's item."""
    source = next(folder for folder in file.parents if folder.name == "src")
    parts = file.relative_to(source).with_suffix("").parts
    module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
    if path[0] not in ("crate", "super") and not file_of(source, (*module, path[0])):
        return None
    for at, name in enumerate(path):
        if name in ("crate", "super"):
            module = module[:-1] if name == "super" else ()
        elif file_of(source, (*module, name)):
            module = (*module, name)
        elif home := file_of(source, module):
            bound = dict(item for _, tree in USE.findall(code(home)) for item in expand(tree))
            if name not in bound:
                return home
            target = definition(home, bound[name] + path[at + 1 :], may_pass_root=True)
            return home if home.name == "lib.rs" and target and not may_pass_root else target
    return file_of(source, module)


def imports(file: Path) -> Iterator[tuple[str, Path]]:
    """A `pub use` only passes a name on, so it counts for whoever uses that name."""
    text = code(file)
    used = [path for public, tree in USE.findall(text) if not public for _, path in expand(tree)]
    inline = [tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", text))]
    for path in used + inline:
        if (target := definition(file, path)) and target != file:
            yield "::".join(path), target


def faults(source: Path, rows: list[list[str]]) -> Iterator[str]:
    layers = [source / row[0] for row in rows]
    yield from (
        f"layers.txt names {layer}, which is gone" for layer in layers if not layer.exists()
    )

    def layer_of(file: Path) -> int:
        homes = [home for home in (file, *file.parents) if home in layers]
        return layers.index(homes[0]) if homes else -1

    graph: dict[Path, set[Path]] = {}
    for file in sorted(source.rglob("*.rs")):
        if file.name in ("lib.rs", "main.rs", "tests.rs") or file.parent.name == "bin":
            continue
        name, layer = file.relative_to(REPOSITORY), layer_of(file)
        if layer < 0:
            yield f"{name} is in none of the layers of layers.txt"
            continue
        for path, target in imports(file):
            if target.name == "lib.rs":
                yield f"{name} takes {path} through lib.rs; import it from its own folder"
            elif layer_of(target) > layer:
                yield f"{name} imports {path} from {target.relative_to(source)}, a later layer"
            elif layer_of(target) == layer and "acyclic" in rows[layer]:
                graph.setdefault(name, set()).add(target.relative_to(REPOSITORY))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these files import each other in a circle: {', '.join(map(str, error.args[1]))}"


def all_faults() -> Iterator[str]:
    listed = Path(__file__).with_name("layers.txt").read_text()
    for source, section in re.findall(r"^\[(.*)\]$([^[]*)", listed, re.MULTILINE):
        rows = [line.split() for line in section.splitlines() if line.strip()]
        yield from faults(REPOSITORY / source, rows)


if __name__ == "__main__":
    sys.exit("\n".join(sorted(set(all_faults()))) or None)
