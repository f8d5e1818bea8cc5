"""Finding numbers, and writing those with a grouping separator in the target's format."""

import re
from functools import cache

lazy import babel
lazy import babel.numbers

NUMBER = re.compile(r"\d+(?:[.,:'’]\d+)*")
_POSSIBLE_GROUP = re.compile(r"\d[., '’]\d{3}(?!\d)")
_NOT_A_QUANTITY = r"(?<![\d.,:'’])(?<![Vv]ersion )"


class NumberLocalizer:
    def __init__(self, source_language: str, target_language: str) -> None:
        self._languages = source_language, target_language

    def find_numbers(self, text: str) -> list[tuple[re.Match[str], str]]:
        """Returns each number with its form in the target, or "" if the model may choose it."""
        if not (_POSSIBLE_GROUP.search(text) and (formats := _load_formats(*self._languages))):
            return [(match, "") for match in NUMBER.finditer(text)]
        pattern, target = formats
        return [(match, _format_number(match, target)) for match in pattern.finditer(text)]

    def localize_text(self, text: str) -> str:
        chunks, offset = list[str](), 0
        for match, localized in self.find_numbers(text):
            chunks += text[offset : match.start()], localized or match[0]
            offset = match.end()
        return "".join(chunks) + text[offset:]


@cache
def _load_formats(*languages: str) -> tuple[re.Pattern[str], babel.Locale] | None:
    """Returns the pattern of the source's numbers, and the target's locale, if Babel has both."""
    try:
        source, target = (babel.Locale.parse(tag.replace("-", "_")) for tag in languages)
    except ValueError, babel.UnknownLocaleError:
        return None
    group, point = babel.numbers.get_group_symbol(source), babel.numbers.get_decimal_symbol(source)
    group = " " if group.isspace() else "['’]" if group in "'’" else re.escape(group)
    integer = rf"[1-9]\d{{0,2}}(?:(?:{group}\d{{3}}){{1,7}}|(?:{group}\d\d){{1,7}}{group}\d{{3}})"
    if point == babel.numbers.get_group_symbol(target):  # The target would read 1.500 as 1500.
        integer += rf"|\d{{1,3}}(?={re.escape(point)}\d{{3}}(?!\d))"
    number = rf"(?P<integer>{integer})(?:{re.escape(point)}(?P<fraction>\d+))?(?![.,:'’]?\d)"
    return re.compile(f"(?a:{_NOT_A_QUANTITY}{number})|{NUMBER.pattern}"), target


def _format_number(match: re.Match[str], target: babel.Locale) -> str:
    """The fraction is copied, since Babel would round it or drop its zeros."""
    if not (integer := match["integer"]):
        return ""
    if not integer.isdigit():
        integer = babel.numbers.format_decimal(int(re.sub(r"\D", "", integer)), locale=target)
    return babel.numbers.get_decimal_symbol(target).join(filter(None, [integer, match["fraction"]]))
