"""Lets the API reference see functions that a factory makes, such as `exp = _unary("exp")`."""

import inspect
from typing import Any

import griffe


class GeneratedFunctions(griffe.Extension):
    """Replaces each such assignment by the function that it holds at run time."""

    def on_members(self, *, obj: griffe.Object, **_: Any) -> None:
        for name, member in list(obj.members.items()):
            is_made = isinstance(member, griffe.Attribute) and isinstance(member.value, griffe.ExprCall)
            if not is_made or name.startswith("_") or obj.is_function:
                continue
            function = getattr(griffe.dynamic_import(obj.path), name, None)
            if inspect.isfunction(function):
                parameters = griffe.Parameters(*map(_parameter, inspect.signature(function).parameters.values()))
                docstring = griffe.Docstring(function.__doc__ or "", parser="google")
                obj.set_member(name, griffe.Function(name, parameters=parameters, docstring=docstring))


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=kind, default=default)
