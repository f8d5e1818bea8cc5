"""Importing a user's subclass by name, and checking its overrides."""

import difflib
import sys
from collections.abc import Iterator
from inspect import isfunction, signature, unwrap
from pathlib import Path
from types import CodeType
from typing import Any
lazy import pkgutil

from srcmtm.common.errors import SrcmtmError

_MIN_SIMILARITY = 0.8


def instantiate_subclass[T](name: str, base: type[T], *arguments: Any, **keywords: Any) -> T:
    """`name` is `package.module:Class`. The module may also be in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if name.startswith("__main__:") and not hasattr(sys.modules["__main__"], name[9:]):
        raise SrcmtmError(f"a script defined {name}: run that script, or give its module's name")
    try:
        subclass = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SrcmtmError(f"cannot import {name} as package.module:Class: {error}") from None
    if not (isinstance(subclass, type) and issubclass(subclass, base)):
        raise SrcmtmError(f"{name} is not a subclass of srcmtm.{base.__name__}")
    try:
        has_constructor = subclass.__init__ is not object.__init__
        signature(subclass.__init__ if has_constructor else lambda _: None).bind(
            None, *arguments, **keywords
        )
    except TypeError as error:
        raise SrcmtmError(f"cannot construct {name}: {error}") from None
    return subclass(*arguments, **keywords)


def check_overrides(subclass: type) -> None:
    """Rejects a method that nothing calls, if its name is close to that of an inherited hook."""
    hooks, methods = set[str](), dict[str, Any]()
    for cls in reversed(subclass.__mro__):
        members = {name: getattr(value, "__func__", value) for name, value in vars(cls).items()}
        functions = {name: value for name, value in members.items() if isfunction(value)}
        if cls.__module__.startswith("srcmtm."):
            hooks |= {name for name in functions if not name.startswith("_")}
        else:
            methods |= functions
    for name in sorted(methods.keys() - hooks):
        codes = (unwrap(method).__code__ for other, method in methods.items() if other != name)
        is_helper = name.startswith("_") or any(name in _iter_names(code) for code in codes)
        matches = difflib.get_close_matches(
            name.lower(), hooks - methods.keys(), 1, _MIN_SIMILARITY
        )
        if matches and not is_helper:
            raise SrcmtmError(
                f"{subclass.__name__}.{name} overrides nothing; did you mean {matches[0]}? "
                "If it is no override, start its name with an underscore"
            )


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
