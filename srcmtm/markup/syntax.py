"""Finding all that is not prose: code between delimiters, and any token that contains syntax.

`_find_tokens` is the general rule. A `_Rule` is needed only where a span may contain spaces,
encloses prose, ends a sentence, or is attached to a word. Each pattern takes linear time.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from srcmtm.markup.spans import (
    ANCHORS,
    BREAK,
    CLOSE_TAG,
    INVISIBLE,
    OPEN_TAG,
    PLACEHOLDER,
    SYMBOL,
    Span,
    SpanCollector,
)

type WordTest = Callable[[str], bool]
"""Whether the model's vocabulary has a word."""


class _Rule(NamedTuple):
    """A group `prose` is translated, between two tags. A group `word` must pass the `WordTest`."""

    trigger: str
    """The pattern is compiled and run only for a text that contains this."""
    pattern: str
    kind: str = PLACEHOLDER


def _enclose(opening: str, closing: str, condition: str = "") -> str:
    """The content has no other `opening`, so that unclosed ones do not take quadratic time."""
    return rf"{opening}{condition}(?:(?!{opening}|{closing}).)*+{closing}"


def _nest(opening: str, closing: str) -> str:
    content = character = rf"[^\{opening}\{closing}{_TAGS}]"
    for _ in range(_MAX_DEPTH):
        group = rf"\{opening}(?:{content})*+\{closing}"
        content = f"{character}|{group}"
    return group


_MAX_DEPTH = 4
_TAGS = OPEN_TAG + CLOSE_TAG + BREAK
_PARENTHESES, _BRACKETS, _BRACES = _nest("(", ")"), _nest("[", "]"), _nest("{", "}")
_PROSE_IN_BRACES = rf"(?P<prose>(?:[^{{}}]|{_BRACES})++)"
_LT, _GT, _AMP = "(?:<|&lt;)", "(?:>|&gt;)", "&(?:amp;)?+"
_KEYWORD = r"(?:if|else?(?:if)?|elif|for|foreach|each|unless|case|when|while|with|plural)\b"
_VERBATIM = r"(?:highlight|raw|verbatim|comment|code|img|nowiki|math|equation|align|lstlisting)\b"
_TEMPLATE_TAG = rf"\{{[{{%](?:{_LT}|[%-])? *"
_CONVERSION = (
    r"[-+\#0']{0,5}(?:\d++|\*(?:\d++\$)?)?(?:\.(?:\*(?:\d++\$)?|\d*+))?(?:hh|ll|[hlLzjt])?"
)
_COLOR = r"(?:[0-9a-fk-or]|\#[0-9a-fA-F]{6})"
_IN_URL = rf'[^][(){{}}\s<>"“”«»\u3000-\u303f\uff00-\uff65{ANCHORS}{BREAK}]'
_TEXT_COMMAND = r"text(?!color)[a-z]+|emph|underline|(?:sub)*section|chapter|title|caption|footnote"
_DATE_FIELD = r"(?:[yYMLdDEHhms]{1,14}+|[ZzXxSkK]{1,3}+|(?<=[ms] )[aA]|Do|'\w++')(?![^\WT])"

CODE_RULES = [
    # reStructuredText's links and roles.
    _Rule("`", r"(:[\w:-]{1,40}:)?`(?P<prose>[^`<]*+)(?<=\s)<[^`<>]++>`(?(1)|__?)"),
    _Rule("`", r":[\w:-]{1,40}:`[^`]++`|`(?<!``)(`{0,2}+)[^`]++(?<! )`\1_{0,2}+(?![\w%`])"),
]
_VERBATIM_END = rf"{_TEMPLATE_TAG}(?:/ ?|end){_VERBATIM}[^{{}}]*+\}}++"
_IMPORT = r"""import (?=['"]|[^\n]*? from ['"])|export (?=const |default |\{)"""
_NOT_MATH = r"[\s{(.,]|[\d.,]++\w*+[ /-]\w\w"  # After `$`: a variable or a price.
TEMPLATE_RULES = [
    _Rule("{", _enclose(_TEMPLATE_TAG + _VERBATIM, _VERBATIM_END), BREAK),
    _Rule("[/", _enclose(rf"\[{_VERBATIM}", rf"\[/{_VERBATIM}\]")),
    _Rule("\\end", _enclose(rf"\\begin\{{{_VERBATIM}", rf"\\end\{{{_VERBATIM}\*?\}}"), BREAK),
    # A statement ends a sentence, and an expression is a placeholder.
    _Rule("%", _enclose(f"{_LT}%", f"%{_GT}", r"(?=\s|[#@!]|-\s*+(?:if|end|els))"), BREAK),
    _Rule("%", _enclose(f"{_LT}%", f"%{_GT}") + rf"|%{_LT}\w++{_GT}(?:{_CONVERSION}[a-z]\b)?"),
    _Rule("?php", _enclose(rf"{_LT}\?php", rf"\?{_GT}", r"(?!\s*+echo)"), BREAK),
    _Rule("?", _enclose(rf"{_LT}\?(?:php|=)", rf"\?{_GT}")),
    _Rule("{%", _enclose(r"\{%", r"%\}", rf"(?=[-+ ]*+(?:end|block|{_KEYWORD}))"), BREAK),
    _Rule("{%", _enclose(r"\{%", r"%\}")),
    _Rule("#}", _enclose(r"\{#", r"#\}"), INVISIBLE),
    _Rule("{{", _enclose(r"\{\{", r"\}\}", rf"(?=[-~ ]*+(?:[#/^]|range \S|{_KEYWORD}))"), BREAK),
    _Rule(BREAK, r"\{\{[- ]*+end[- ]*+\}\}", BREAK),  # Alone, `end` is a variable.
    _Rule("{{", _enclose(r"\{\{", r"\}\}") + r"\}?"),
    _Rule("{", rf"\{{(?:[#:/]{_KEYWORD}|else|if \$)[^{{}}]*+\}}", BREAK),
    _Rule("@", rf"@(?<!\w@)(?:end)?{_KEYWORD}(?![.@-]\w)(?: ?{_PARENTHESES})?", BREAK),
    _Rule("port ", rf"(?m:^(?:{_IMPORT})[^\n]++)", BREAK),
    _Rule(' "', r'(?m:^(?:===|!!!|\?\?\?)[\w +!]*+"(?P<prose>[^"]++)")'),  # A title in MkDocs.
    # Mathematics.
    _Rule("\\", _enclose(r"\\\(", r"\\\)") + "|" + _enclose(r"\\\[", r"\\\]")),
    _Rule("$", rf"\$\$[^$]++\$\$|\$(?<![\w\\]\$)(?!{_NOT_MATH})[^$\n]++(?<![ (\"'])\$(?![\w{{(])"),
]
"""These run before HTML is parsed, since code may contain `<` and `>`."""

_ARGUMENTS = f"(?:{_BRACKETS}|{_BRACES})"
_WORDS = r" *+(?u:[^\W_])++ (?u:[^\W_]|[ ',])++[.!?]?"
_PROSE_IN_BRACKETS = (
    r"\[(?![!^#.:/-]|[^\[\]]*?(?:(?<!\w)@|\w=))(?=[^\[\]]*?(?u:[^\W\dA-Z_]{2}))"
    r"(?P<prose>[^\[\]]++)\]"
)
"""Not `[^note]`, `[see @lee]`, `[gallery id=1]` or `[OPTION]`."""
_DIRECTIVE_NAME = r"(?<!\S)(?::{2,}+\w++|[a-z]++:[^\s\[]*+)"
_FUNCTION_NAME = r"[$@%][\w.:]*+|\w(?:[.:]*+\w)*+(?!\((?:e?[sn]\)|[a-zA-Z']++ [a-zA-Z]|\d))"
"""Not in `file(s)`, `dog(a big one)` or `Article 6(2)`."""
_PLURAL_RANGE = r"(?:\{\d++\}|\[\d++,[\d*]++\])"
_RULES = [
    _Rule("://", r"\[\w++://[^\s\[\]]++ (?P<prose>[^\[\]]++)\]"),
    _Rule("://", rf"(?<![\w+])[\w+]++://(?:{_IN_URL}|[(\[{{]{_IN_URL}*+[)\]}}])*(?<![.,;:!?'*])"),
    # Format directives.
    _Rule("%", r"%%(?![a-zA-Z])|%(?<=\d%)(?=-)", SYMBOL),
    _Rule("%", r"%(?:[a-zA-Z_][\w.]++%(?![a-zA-Z])|(?:\d\$)?#@\w++@)"),
    _Rule("%", rf"%(?:(?:\d++\$|\(\w++\)){_CONVERSION}[a-zA-Z@]|{_CONVERSION}[a-zA-Z@](?![a-z]))"),
    _Rule("%", r"%L?\d++(?:%(?!\w))?|%s(?=(?P<word>[a-z]++))"),
    _Rule("$", r"\b[A-Z]{1,2}\$(?=\d)", SYMBOL),
    # Windows paths, LaTeX and escape sequences.
    _Rule(":\\", r"\b[A-Z]:\\[\w.\\-]*\w"),
    _Rule("\\", rf"\\(?:(?:begin|end){_BRACES}|item\b|newline\b){_ARGUMENTS}*+", BREAK),
    _Rule("\\", rf"\\(?:{_TEXT_COMMAND}|(?:href|textcolor){_BRACES})\*?\{{{_PROSE_IN_BRACES}\}}"),
    _Rule("{\\", rf"\{{\\[a-z]++ {_PROSE_IN_BRACES}\}}"),
    _Rule("{", rf"(?<![$%#])(?:\\[a-zA-Z]++)?\{{(?P<prose>{_WORDS})\}}"),
    _Rule("\\", rf"~?\\[a-zA-Z]++\*?{_ARGUMENTS}++|\\[^\w\s\\{ANCHORS}{BREAK}]"),
    _Rule("\\", r'(?:\\[nrt](?![a-z]))++(?<!\s\\[rt]|"\\.(?="))', BREAK),
    _Rule("\\", r"\\[nrt](?<=\S..)(?=(?P<word>[a-z]++))", BREAK),
    # Alerts, check boxes, wiki links, plural forms, substitutions and links.
    _Rule("[", r"\[(?:![a-zA-Z]++|\*)\][+-]?|(?m:^[-*+ ]{0,9}\[[ xX]\])(?= )", BREAK),
    _Rule("[[", r"\[\[[^\[\]|:]++\|(?P<prose>[^\[\]|]++)\]\]|!?\[\[[^\[\]]*+\]\]"),
    _Rule("|", r"\|(?<= \|)(?= )", BREAK),
    _Rule("|", rf"\|(?<=[\w.!?]\|)(?:{_PLURAL_RANGE}|(?=[A-Z][a-z]|[{{:]|\d++ ))", BREAK),
    _Rule("|", r"\|(?<!\S\|)\w[\w ]*+(?<! )\|_*+(?!\w)"),
    _Rule("](", rf"!?\[(?P<prose>[^\[\]]*+)\]{_PARENTHESES}(?:{_BRACES})?"),
    _Rule("[", rf"(?:{_DIRECTIVE_NAME}|(?<![\w/=\]$@\\])){_PROSE_IN_BRACKETS}{_ARGUMENTS}*+"),
    # Any other brackets are code, as are calls and attributes.
    _Rule("{", rf"[$%#@]?{_BRACES}"),
    _Rule("[", rf"(?:(?<![\w$@])[$@]?\w++(?=\[[0a-zA-Z_'\"\]]))?{_BRACKETS}"),
    _Rule("(", rf"(?<![\w$@%.:])(?:{_FUNCTION_NAME}){_PARENTHESES}"),
    _Rule("=", rf"(?<![\w-])[\w-]++=(?:\"[^\"{_TAGS}]*+\"|'[^'{_TAGS}]*+')"),
    _Rule(f"-{SYMBOL}", rf"(?<![\w$])\$?\w++(?:-{SYMBOL}{{4}}\w++)++"),  # An escaped `a->b`.
    # Emphasis, colour codes, definition lists, emoji and minus signs.
    _Rule("_", r"_(?<!\w_)(?!_\w+__)_?(?P<prose>[^\s_][^_]*+)(?<!\s)__?(?!\w)"),
    _Rule("§", r"(?:§[0-9a-fk-or]){1,8}+(?<!§\d(?![^\W\d]))", SYMBOL),
    _Rule("&", rf"(?<![A-Z])(?:{_AMP}{_COLOR}){{1,8}}+(?![a-z\d])", SYMBOL),
    _Rule("&", rf"{_AMP}{_COLOR}(?=(?P<word>[a-z]{{3,}}))", SYMBOL),
    _Rule(":", r"(?m:^:(?= ))", BREAK),
    _Rule(":", r":(?<!\S:)[a-z][\w+-]*+:(?!\w)|[:;](?<!\S.)-?[()](?!\w)", SYMBOL),
    _Rule("3", rf"[<{SYMBOL}]/?3(?![.,]?\w)", SYMBOL),
    _Rule("-", r"-(?<![^\s(]-)(?=\d)", SYMBOL),
]
_BRACKET_TAG = re.compile(r"[\[{](?:(/)|#?)([a-zA-Z][\w-]*+)(?:[= ][^\[\]{}]*+)?[\]}]")
_MNEMONIC = rf"(?<![^\s(\"'{ANCHORS}])([a-zA-Z]*+)(_|{_AMP})([a-zA-Z]++)(?![\w(=/]|\.\w)"
_MAX_MNEMONIC_PART = 2
_DATE_PATTERN = rf"(?<![\w'-]){_DATE_FIELD}(?:(?:[ ,./:-]{{1,3}}+|'T'|T){_DATE_FIELD})*+(?![\w'])"
_DATE_EVIDENCE = re.compile(r"yy|YY|MMM|EEE|LLL|ddd|[/.:-](?:MM|dd|DD|mm|ss)|MM[/.-]")
_SINGLE_LETTERS = re.compile(r"(?:[a-zA-Z][ ,./:-]++)+[a-zA-Z]")
"""A date pattern in PHP's style, such as `F j, Y`."""
_CODE_WITH_DIGITS = re.compile(
    r"\b[a-zA-Z]++\d\w*(?:[-./]\d+)*"
    r"|(?<![\d.])\d++(?:(?:[-/]\d++){2,}|(?:[a-zA-Z]++\d++)+|(?:\.\d{3})*+\.\d\d?(?:\.\d++)+"
    r"|(?:\.[12]\d\d){3}(?![.,]?\d))",
    re.ASCII,
)
"""`x86`, a date, `1920x1080`, a version, or an IP address."""

_TOKEN = re.compile(
    rf'[^\s"“”„‘«»—–…{ANCHORS}{BREAK}\u0e00-\u0eff\u2190-\u9fff\uac00-\ud7af\uff00-\U0010ffff]++'
)
_SYNTAX = re.compile(
    rf"""\\ | [@§%$|_\#](?:[^\W\d]|{PLACEHOLDER}) | [^\W_]_ | &(?!amp\b)[^\W\d] | &amp;[^\W\d]
    | [\w{PLACEHOLDER}](?:[][{{}}@§%$|=^+<>]++|::|->)[-\w/~{PLACEHOLDER}] | [a-zA-Z](?:\+\+|\#|=)
    | [a-z]:[a-z] | \w\.[a-z]{{2}} | [a-z]{{2}}\.[a-z]\b | WWW\. | (?:/\w++){{3}}
    | ^(?: :[^\W\d] | \.[a-z]{{2}} | /[\w.]{{2}} | [~.]{{1,2}}/\w | --[a-zA-Z] | -[a-zA-Z]\b )""",
    re.VERBOSE,
)
_POSSIBLE_SYNTAX = re.compile(r"[#-&+/<-@\[-_{-~§]|[.:-](?:(?<!\w-)[^\W\d]|-)")
_POSSESSIVE = "'s", "’s"

_UNIT = r"(?:[b-df-hj-np-tv-zB-DF-HJ-NP-TV-Z]{1,3}|[KMGT]iB|min|sec)"
_WITH_AFFIXES = re.compile(
    rf"{PLACEHOLDER}++(?:(?:[!-@\[-`{{-~{SYMBOL}]{{1,8}}|{_UNIT}){PLACEHOLDER}++)*+"
    rf"(?:[.,:]?\d++)?(?:{_UNIT}(?![^\W_]))?"
)
_PREFIX = re.compile(rf"(?:\d[\d.,:]*|(?<![^\W_]){_UNIT})\Z")
_DELIMITERS = frozenset(["''", "`'", "()", "[]", "<>"])  # In MessageFormat, `'` is syntax.
_QUOTES = _DELIMITERS | {'""', "“”", "‘’", "„“", "«»", "»«"}
_POSITIONAL = re.compile(
    rf"""%% | \{{\{{(?![<%&]) | (%{_CONVERSION}(?:[a-zA-Z@]|<\w+>) | \{{[:!}}%] | \{{\{{
    | ^<(?!img\b|\d)[^<>]*+(?<=/)> | ^(?:§|{_AMP}){_COLOR}(?!\w))""",
    re.VERBOSE,
)
_SELECTOR = r"\s*+=?[\w-]++\s*+\{"
_ICU = re.compile(
    rf"""(?P<first>\{{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,(?:\s*offset:\s*\d+)?{_SELECTOR})
    |\{{[^{{}}]*+\}} | (?P<next>\}}{_SELECTOR}) | (?P<last>\}}\s*+\}}) | (?P<count>\#)""",
    re.VERBOSE,
)


def apply_rules(spans: SpanCollector, rules: list[_Rule], is_word: WordTest) -> None:
    for rule in rules:
        if rule.trigger in spans.masked:
            pattern = _compile_pattern(rule.pattern)
            for _ in range(_MAX_DEPTH if "prose" in pattern.groupindex else 1):
                spans.add(_find_matches(pattern, spans.masked, rule.kind, is_word))


def add_syntax(spans: SpanCollector, is_word: WordTest) -> None:
    if "[/" in spans.masked or "{/" in spans.masked:
        spans.add(_find_bracket_tags(spans.masked))
    apply_rules(spans, _RULES, is_word)
    if "_" in spans.masked or "&" in spans.masked:
        spans.add(_find_mnemonics(spans.masked, is_word))
    if _SINGLE_LETTERS.fullmatch(spans.masked):
        spans.add([(0, len(spans.masked), PLACEHOLDER)])
    elif _DATE_EVIDENCE.search(spans.masked):
        matches = _compile_pattern(_DATE_PATTERN).finditer(spans.masked)
        spans.add((*m.span(), PLACEHOLDER) for m in matches if _DATE_EVIDENCE.search(m[0]))
    if _POSSIBLE_SYNTAX.search(spans.masked):
        spans.add(_find_tokens(spans.masked))
    spans.add_matches(_CODE_WITH_DIGITS, PLACEHOLDER)


def extend_placeholders(spans: SpanCollector, reads_quotes: bool) -> Iterator[Span]:
    """Makes `%dx%d`, `{0}km` and `'{0}'` single placeholders, and the `%s` of `file%s` a symbol."""
    masked, offset, quotes = spans.masked, 0, _DELIMITERS if reads_quotes else _QUOTES
    for match in _WITH_AFFIXES.finditer(masked):
        start, end = match.span()
        if start > offset and masked[start - 1] != " ":
            if prefix := _PREFIX.search(masked, max(offset, start - 24), start):
                start = prefix.start()
            while start > offset and spans.text[start - 1] + spans.text[end : end + 1] in quotes:
                if {masked[start - 1], masked[end]} & {OPEN_TAG, CLOSE_TAG, BREAK}:
                    break
                start, end = start - 1, end + 1
        adjacent = masked[max(0, start - 2) : start].rstrip(".,;!?")[-1:] + masked[end : end + 1]
        yield start, end, PLACEHOLDER if adjacent.lower() == adjacent.upper() else SYMBOL
        offset = end


def is_positional(span_text: str) -> bool:
    """Whether the order has a meaning, as for `%s`, `{}`, `<x/>`, `{% a %}` and colour codes."""
    return any(_POSITIONAL.findall(span_text))


def find_icu_syntax(text: str) -> Iterator[Span]:
    """Yields all of `{n, plural, one {# dog} other {# dogs}}` except the words."""
    depth = 0
    for match in _ICU.finditer(text):
        group = match.lastgroup
        if group == "first" or (group and depth):
            depth += (group == "first") - (group == "last")
            yield *match.span(), PLACEHOLDER if group == "count" else BREAK


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.DOTALL)


def _find_matches(
    pattern: re.Pattern[str], text: str, kind: str, is_word: WordTest
) -> Iterator[Span]:
    for match in pattern.finditer(text):
        groups = match.groupdict()
        if prose := groups.get("prose"):
            yield match.start(), match.start("prose"), OPEN_TAG
            yield match.start("prose") + len(prose.rstrip()), match.end(), CLOSE_TAG
        elif not groups.get("word") or is_word(groups["word"]):
            yield *match.span(), kind


def _find_tokens(text: str) -> Iterator[Span]:
    """Yields each token that no ordinary sentence has, without the punctuation around it."""
    for match in _TOKEN.finditer(text):
        if not match[0].isalpha():
            start = match.end() - len(token := match[0].lstrip("('¿¡*[<"))
            token = token.rstrip(".,;:!?)'’*]>").removesuffix("&amp")
            token = token[:-2] if token.endswith(_POSSESSIVE) else token
            if _SYNTAX.search(token):
                yield start, start + len(token), PLACEHOLDER


def _find_bracket_tags(text: str) -> Iterator[Span]:
    """Yields the tags of `[b]dog[/b]` and `{b}dog{/b}`."""
    tags = list(_BRACKET_TAG.finditer(text))
    closed_names = {tag[2].lower() for tag in tags if tag[1]}
    for tag in tags:
        if tag[2].lower() in closed_names:
            yield *tag.span(), CLOSE_TAG if tag[1] else OPEN_TAG


def _find_mnemonics(text: str, is_word: WordTest) -> Iterator[Span]:
    """Yields the marker in `E_xit`, `&Open` and `do_g`, but not in `user_name`."""
    for match in _compile_pattern(_MNEMONIC).finditer(text):
        left, _, right = match.groups()
        is_split = left and min(len(left), len(right)) <= _MAX_MNEMONIC_PART < len(left + right)
        if (left + right).istitle() or (is_split and right.islower() and is_word(left + right)):
            yield *match.span(2), INVISIBLE
