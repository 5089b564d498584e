"""Digests of the user's own code behind a model. Comments and layout do not count."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 20_000
# Syntax trees and bytecode differ between versions of Python, so only the same one can compare.
_PYTHON = sys.implementation.cache_tag


@cache
def _is_users_file(file: str) -> bool:
    installed = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    ours = str(Path(__file__).parents[1])
    return not file.startswith((*installed, ours, "<frozen")) and "-packages" not in file


def is_users_module(module: object) -> bool:
    facts = vars(module) if isinstance(module, ModuleType) else {}
    file, name = str(facts.get("__file__")), str(facts.get("__name__"))
    is_source = file.endswith(".py") and sys.modules.get(name) is module
    return is_source and _is_users_file(file) and name.partition(".")[0] != "torch"


def file_digests(files: Iterable[Path]) -> dict[str, str]:
    trees = [
        (file.name, ast.dump(ast.parse(file.read_bytes()))) for file in files if file.is_file()
    ]
    return _by_name((f"{name} {_PYTHON}", tree.encode()) for name, tree in trees)


def object_digests(network: Any, with_arrays: bool) -> dict[str, str]:
    """Of each of the user's functions that `network` can reach, and maybe of its float arrays."""
    found: list[tuple[str, bytes]] = []
    waiting = [("model", network)]
    seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
    while waiting and len(seen) < _MOST_OBJECTS:
        name, item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType) and _is_users_file(item.__code__.co_filename):
            found.append((f"{item.__qualname__} {_PYTHON}", _instructions(item.__code__).encode()))
        elif with_arrays and (values := _float_bytes(item)):
            found.append((f"{name} array", values))
        waiting += _reached_from(name, item)
    return _by_name(found)


def _by_name(contents: Iterable[tuple[str, bytes]]) -> dict[str, str]:
    digests = defaultdict(set)
    for name, content in contents:
        digests[name].add(hashlib.sha256(content).hexdigest()[:16])
    return {name: " ".join(sorted(own)) for name, own in digests.items()}


def _instructions(code: CodeType) -> str:
    def text(constant: Any) -> str:
        if isinstance(constant, CodeType):
            return _instructions(constant)
        # A set of strings has another order in each process.
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    return repr((code.co_code, code.co_names, list(map(text, code.co_consts))))


def _float_bytes(item: Any) -> bytes:
    if "torch" in sys.modules and isinstance(item, sys.modules["torch"].Tensor):
        item = item.float().numpy(force=True) if item.is_floating_point() else None
    is_weights = isinstance(item, np.ndarray) and item.dtype.kind == "f"
    return item.tobytes() if is_weights else b""


def _reached_from(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, FunctionType):
        if _is_users_file(item.__code__.co_filename):
            yield from _globals_of(item)
        for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
    elif isinstance(item, MethodType):
        yield from ((name, item.__func__), (name, item.__self__))
    elif isinstance(item, partial):
        yield from ((name, part) for part in (item.func, *item.args, *item.keywords.values()))
    elif isinstance(item, staticmethod | classmethod):
        yield name, item.__func__
    elif isinstance(item, type):
        for kind in item.__mro__:
            if not _is_library_class(kind):
                yield from vars(kind).items()
    elif isinstance(item, dict):  # modules keep their layers, weights and hooks in these
        yield from ((str(key), value) for key, value in list(item.items())[:_MOST_OBJECTS])
    elif callable(item) or not _is_library_class(type(item)):
        yield name, type(item)
        yield from getattr(item, "__dict__", {}).items()


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    names, waiting = set[str](), [function.__code__]
    while waiting:
        code = waiting.pop()
        names.update(code.co_names)
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    yield from used.items()
    for module in filter(is_users_module, used.values()):
        yield from ((name, vars(module)[name]) for name in names & vars(module).keys())


def _is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and kind.__module__ != "__main__" and not is_users_module(module)
