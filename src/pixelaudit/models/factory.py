"""`file.py:factory`: a function or class in the user's own file that builds the model."""

import importlib.util
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.models.code import is_users_module
from pixelaudit.models.request import existing_file


def call_factory(text: str, forms: str) -> tuple[Any, list[Path]]:
    """The model, and the files of the user's own code that were run to build it."""
    file, _, name = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"name the function that builds the model: {text}:FUNCTION")
    if not file.endswith(".py"):
        raise InputError(f"cannot load {text!r}: {forms}")
    imported = set(sys.modules)
    with named_in_file(existing_file(file), name) as factory:
        is_built = hasattr(factory, "state_dict") and not isinstance(factory, type)
        model = factory if is_built else factory()
    added = [module for key, module in list(sys.modules.items()) if key not in imported]
    return model, [Path(str(module.__file__)) for module in added if is_users_module(module)]


@contextmanager
def named_in_file(path: Path, name: str) -> Iterator[Any]:
    """Runs the user's file, which can import its neighbours as a script can, and gives one name."""
    folder = str(path.resolve().parent)
    was_there = folder in sys.path
    sys.path.insert(0, folder)
    try:
        namespace = _execute(path)
        if name not in namespace:
            home = namespace["__name__"]
            own = [key for key, item in namespace.items() if getattr(item, "__module__", 0) == home]
            raise InputError(f"{path} has no {name!r}; it defines: {', '.join(own) or 'nothing'}")
        yield namespace[name]
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}:{name} failed: {one_line(error)}") from error
    finally:
        # Last from now on: the code may import more when it runs, but must hide nothing.
        sys.path.remove(folder)
        sys.path.extend([] if was_there else [folder])


def _execute(path: Path) -> dict[str, Any]:
    # A name of its own, so that a file called `model.py` or `json.py` hides nothing.
    spec = importlib.util.spec_from_file_location(f"pixelaudit_model_{uuid.uuid4().hex}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
