"""The format directives that a gettext message's flags announce, such as `%s` for `c-format`."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from srcmtm.common.errors import SrcmtmError


class _Syntax(NamedTuple):
    directive: str
    escapes: dict[str, str]
    """The escape sequence of each character that would start a directive."""


_SIZE = r"(?:\*(?:\d+\$)?|\d*+)"
_FIELD = rf"(?:\d+\$|\([^()]*\))?[-+ #0'I,]*+{_SIZE}(?:\.{_SIZE})?"
_CONVERSION = r"(?:<PRI\w+>|(?:hh|ll|[hlLqjzZtv])?[A-Za-z%@])"
_PRINTF = rf"%(?:{_FIELD}{_CONVERSION})?"
_BRACES = r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*+\}|[{}]"
_PERCENT, _BRACE, _TILDE = {"%": "%%"}, {"{": "{{", "}": "}}"}, {"~": "~~"}
_LISP = _Syntax(r"~[-+\d,#vV:@]*+(?:'.)?[\s\S]?", _TILDE)
_NUMBERED = _Syntax(r"%L?(?:\d+|n)", {})
_C = _Syntax(_PRINTF, _PERCENT)
_GCC = _Syntax(rf"%(?:\d+\$)?[q+#lw]*+(?:\.{_SIZE})?.?", _PERCENT)
_SYNTAXES = {
    **dict.fromkeys(["c", "objc", "python", "javascript", "java-printf", "awk", "lua", "perl"], _C),
    **dict.fromkeys(["tcl", "go", "elisp", "librep", "sh-printf", "d", "ocaml"], _C),
    **dict.fromkeys(["python-brace", "csharp", "c++", "rust"], _Syntax(_BRACES, _BRACE)),
    **dict.fromkeys(["qt", "qt-plural", "kde", "kde-kuit"], _NUMBERED),
    **dict.fromkeys(["ycp", "smalltalk"], _Syntax(r"%[\d%]?", _PERCENT)),
    **dict.fromkeys(["lisp", "scheme"], _LISP),
    **dict.fromkeys(["gcc-internal", "gfc-internal"], _GCC),
    "boost": _Syntax(rf"%\d+%|%\|[^|]*\||{_PRINTF}", _PERCENT),
    "java": _Syntax(
        r"\{(?:[^{}]|\{[^{}]*\})*+\}|'[{}]*'|['{}]", {"'": "''", "{": "'{'", "}": "'}'"}
    ),
    "object-pascal": _Syntax(rf"%\d*:{_FIELD}[A-Za-z]|{_PRINTF}", _PERCENT),
    "perl-brace": _Syntax(r"\{\w+\}", {}),
    "php": _Syntax(rf"%(?:\d+\$)?-?'.{_FIELD}[A-Za-z]|{_PRINTF}", _PERCENT),
    "ruby": _Syntax(rf"%{_FIELD}(?:\{{\w+\}}|<\w+>{_FIELD}[A-Za-z])|{_PRINTF}", _PERCENT),
    "sh": _Syntax(r"\$(?:\{\w+\}|\w+)?", {}),
}
_PLACEHOLDER = r"\{\d+\}"
_COMMON = re.compile(r"%(?:\d\$|\(\w+\))?[-\d.]*(?:ll?|z)?[cdfgimsuxX]|\{\w+\}")
_NON_POSITIONAL = re.compile(r"%(?:\d+\$|\(|\{|<\w+>\w|L?\d+%?$|%)|\$|\{+\w|[{}]{2}")


class Directives:
    """Replaces a message's directives with `{0}`, `{1}` and so on, and restores them.

    If all are common ones, which the translator protects, they stay, so that a memory can match.
    """

    def __init__(self, message: str, flags: Iterable[str]) -> None:
        names = (flag.removeprefix("possible-").removesuffix("-format") for flag in flags)
        self._pattern, self._escapes = _combine_syntaxes(tuple(n for n in names if n in _SYNTAXES))
        chunks = self._pattern.split(message) if self._pattern else [message]
        self.directives: list[str] = chunks[1::2]
        chunks[1::2] = self._placeholders = [f"{{{n}}}" for n in range(len(self.directives))]
        self._is_literal = all(map(_COMMON.fullmatch, self.directives)) and not any(
            text[:1].isalnum() for text in chunks[2::2]
        )
        self.masked = message if self._is_literal else "".join(chunks)

    def mask(self, text: str) -> str:
        """Converts an earlier translation or source to the form of `masked`."""
        return text if self._is_literal else self._replace_directives(text)

    def _replace_directives(self, text: str) -> str:
        unused: dict[str, list[str]] = {}
        for directive, placeholder in zip(self.directives, self._placeholders, strict=True):
            unused.setdefault(directive, []).append(placeholder)
        pattern = "|".join(map(re.escape, ["%%", *sorted(unused, key=len, reverse=True)]))
        return re.sub(pattern, lambda match: (unused.get(match[0]) or [match[0]]).pop(0), text)

    def restore(self, translation: str) -> str:
        if not self._pattern:
            return translation
        if self._is_literal:
            if _order_arguments(self._pattern.findall(translation)) == _order_arguments(
                self.directives
            ):
                return translation
            translation = self._replace_directives(translation)
        chunks = re.split(f"({_PLACEHOLDER})", translation)
        if sorted(chunks[1::2]) == sorted(self._placeholders):
            expected = self.directives
            # A program fills in %s and {} by position, so they must keep their order.
            if all(map(_NON_POSITIONAL.match, expected)):
                expected = [expected[int(chunk[1:-1])] for chunk in chunks[1::2]]
            texts = chunks[::2] = [text.translate(self._escapes) for text in chunks[::2]]
            chunks[1::2] = expected
            # Adjacent text can change a directive, as `s` does after `$name`.
            escaped = {escape for escape in self._escapes.values() if escape in "".join(texts)}
            actual = self._pattern.findall(restored := "".join(chunks))
            if [d for d in actual if d not in escaped] == [d for d in expected if d not in escaped]:
                return restored
        raise SrcmtmError("the translation does not have the format directives of its source")


def _order_arguments(directives: list[str]) -> list[str]:
    """Converts `%2$d`, `%1$s` to `%s`, `%d`."""
    ordered = list(enumerate(sorted(directives), 1))
    if all(directive.startswith(f"%{n}$") for n, directive in ordered):
        return [directive.replace(f"{n}$", "", 1) for n, directive in ordered]
    return directives


@functools.lru_cache
def _combine_syntaxes(names: tuple[str, ...]) -> tuple[re.Pattern[str] | None, dict[int, str]]:
    syntaxes = [_SYNTAXES[name] for name in names]
    pattern = "|".join([*(syntax.directive for syntax in syntaxes), _PLACEHOLDER])
    escapes = str.maketrans({**syntax.escapes for syntax in syntaxes})
    return re.compile(f"({pattern})") if syntaxes else None, escapes
