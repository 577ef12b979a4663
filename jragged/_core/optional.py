"""Packages that jragged does not depend on."""

from __future__ import annotations

import importlib
import sys
from typing import Any


def is_imported(module: str) -> bool:
    """Whether the program has imported `module`."""
    return module in sys.modules


def is_instance(obj: Any, module: str, *names: str) -> bool:
    """Whether `obj` is of one of these classes. It imports nothing: no object comes from a module not yet imported."""
    return any(isinstance(obj, getattr(sys.modules.get(module), name, ())) for name in names)


def require(op: str, name: str, extra: str | None = None) -> Any:
    """The module `name`, or an error that says how to install it, through one of jragged's extras if it has one."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        fix = f"In your clone of jragged, run: pip install '.[{extra}]'" if extra else f"Run: pip install {package}"
        raise ModuleNotFoundError(f"jragged.{op} needs the {package} package. {fix}", name=package) from None
