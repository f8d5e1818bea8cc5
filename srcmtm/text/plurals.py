"""gettext's plural forms."""

import gettext
import re
from collections import Counter

lazy from babel.messages.plurals import PLURALS

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import get_base_language

_RULE = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
_MIN_FREQUENT_USES = 5
"""msgfmt lets a form omit the number if fewer than this many of 0 to 1,000 select it."""


def get_plural_rule(language: str) -> str:
    """Returns the value of the Plural-Forms header."""
    for name in (language.replace("-", "_"), get_base_language(language)):
        if name in PLURALS:
            return "nplurals={}; plural={};".format(*PLURALS[name])
    raise SrcmtmError(
        f"no plural rule is known for the language {language!r}: "
        "set Language or Plural-Forms in the catalogue's header"
    )


class PluralForms:
    def __init__(self, rule: str) -> None:
        try:
            if not (match := _RULE.search(rule)):
                raise ValueError
            select_form = gettext.c2py(match[2].strip())
            uses = Counter(map(select_form, range(1001)))
        except ValueError, ZeroDivisionError:
            raise SrcmtmError(f"the header's Plural-Forms is not valid: {rule[:80]}") from None
        self.count, self.singular_form = int(match[1]), select_form(1)
        self.plural_form = uses.most_common(1)[0][0]
        self._is_rare = uses[self.singular_form] < _MIN_FREQUENT_USES

    def find_singular_form(self, singular: list[str], plural: list[str]) -> int | None:
        """Returns the form for the singular's translation. The arguments are the texts' directives.

        Russian has one form for 1 and 21, which cannot use "one file" for "%d files".
        """
        if self._is_rare:
            are_named = all(directive.startswith(("%(", "{", "$")) for directive in plural)
            is_prefix = singular == plural[: len(singular)]
            is_valid = is_prefix or (are_named and {*singular} <= {*plural})
        else:
            is_valid = self.count > 1 and singular == plural
        return self.singular_form if is_valid else None
