"""Language tags and language-specific rules. A plain `en` or `de` does not load langcodes."""

import functools
import locale
import re
from collections.abc import Iterable
from pathlib import Path

lazy import langcodes
lazy import regex

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import COMPRESSION_SUFFIXES

type Languages = tuple[str, str]  # (source, target); an unknown language is empty.

_SCRIPTS_WITHOUT_SPACES = {
    "zh": r"\p{Han}",
    "ja": r"[\p{Hiragana}\p{Katakana}]",
    "th": r"\p{Thai}",
    "km": r"\p{Khmer}",
    "lo": r"\p{Lao}",
    "my": r"\p{Myanmar}",
    "bo": r"\p{Tibetan}",
}
_EQUIVALENT_LANGUAGES = {"no": "nb", "iw": "he", "in": "id", "fil": "tl"}
_MIN_SCRIPT_FRACTION = 0.15  # Of the letters. Low, since names and code in Latin script are long.
# Nearly any three letters are a language code, but these file suffixes mean something else.
_COMMON_SUFFIXES = re.compile(
    "all|bak|bin|bpe|csv|dat|dev|doc|gen|hyp|log|mix|new|old|out|raw|ref|seg|sgm|spm|src|sub|sys"
    "|tar|tgt|tmp|tmx|tok|trg|trn|tst|tsv|txt|val|xml"
)


def choose_language(
    requested: str | None,
    path: Path,
    inherited: str = "",
    flag: str = "--tgt-lang",
    sample_lines: Iterable[str] = (),
) -> str:
    """Returns a standard tag or "", from `requested` (the value of `flag`), `path` or `inherited`.

    The first with a language applies. The script of `sample_lines` can override the last two.
    """
    if requested:
        return parse_language(requested, flag)
    language = standardize_tag(get_path_language(path)) or find_language(inherited)
    return correct_language_by_script(language, sample_lines)


def parse_language(tag: str, flag: str) -> str:
    if standard_tag := find_language(tag):
        return standard_tag
    raise SrcmtmError(f"{flag} must be a language code such as de, ja, zh or pt-BR, not {tag!r}")


def find_language(text: str) -> str:
    """Returns the standard tag for a tag or English name (`fi` for `fin` or `Finnish`), or ""."""
    if (standard_tag := standardize_tag(text)) or len(text) <= 3:
        return standard_tag
    try:
        return standardize_tag(str(langcodes.find(text, "en")))
    except LookupError:
        return ""


def get_path_language(path: Path) -> str:
    """Returns `en` for train.en, train.en.bpe or train.en.txt.xz, and "" if there is no tag."""
    fallback = ""
    for suffix in reversed(path.suffixes):
        if suffix.lower() not in COMPRESSION_SUFFIXES and _is_language_suffix(tag := suffix[1:]):
            if len(get_base_language(tag)) == 2:
                return tag
            fallback = fallback or tag
    return fallback


def correct_language_by_script(language: str, lines: Iterable[str]) -> str:
    """Returns `language`, unless the script of `lines` identifies a language without spaces."""
    return (_detect_by_script(lines) or language) if get_word_separator(language) else language


@functools.cache
def get_base_language(language: str) -> str:
    """Returns the code whose rules apply (`zh` for `zh_CN`, `cmn` or `yue`), or "" if unknown."""
    if len(code := _split_subtags(language)[0]) <= 2:
        return code
    if not (tag := find_language(language)):  # An older model may store any string here.
        return ""
    parsed = langcodes.Language.get(tag).prefer_macrolanguage()
    return "zh" if parsed.maximize().script in ("Hans", "Hant") else parsed.language or ""


def is_same_language(first: str, second: str) -> bool:
    """Ignores regions, and the suffixes of a locale such as `sr_RS.UTF-8@latin`."""
    return _normalize_language(first) == _normalize_language(second) != ""


def _normalize_language(tag: str) -> str:
    language = get_base_language(re.split("[.@]", tag.strip())[0])
    return _EQUIVALENT_LANGUAGES.get(language, language)


def is_language_mismatch(first: str, second: str) -> bool:
    """False if either language is unknown."""
    return len(set(map(_normalize_language, (first, second))) - {""}) > 1


def find_closest_tags(tags: Iterable[str], requested: str, any_region: bool = False) -> list[str]:
    """Returns `requested` if it is in `tags`, or else the tags that can denote the same variety.

    `pt` matches `pt-BR`, and `zh-Hans` matches `zh-CN`. With `any_region`, `pt-PT` matches `pt-BR`
    if no other tag does.
    """
    base = requested and get_base_language(requested)
    tags = [tag for tag in tags if base and get_base_language(tag) == base]
    if not tags or requested in tags:
        return [tag for tag in tags if tag == requested]
    distances = [_compute_distance(tag, requested) for tag in tags]
    minimum = min(*distances, int(any_region))
    return [tag for tag, distance in zip(tags, distances, strict=True) if distance == minimum]


@functools.lru_cache(256)
def _compute_distance(*tags: str) -> int:
    """For two tags of one language: 2 if the scripts differ, 1 if the regions do, or else 0."""
    if not all(map(langcodes.tag_is_valid, tags)):
        return 1
    first, second = parsed = list(map(langcodes.Language.get, tags))
    is_specific = all(tag.script or tag.territory for tag in parsed)
    if is_specific and first.maximize().script != second.maximize().script:
        return 2
    return int(len({first.territory, second.territory} - {None}) > 1)


def get_word_separator(language: str) -> str:
    is_romanised = "latn" in _split_subtags(language)
    return " " if is_romanised or get_base_language(language) not in _SCRIPTS_WITHOUT_SPACES else ""


def get_sentence_separator(language: str) -> str:
    """Thai and related scripts have spaces between sentences, though not between words."""
    return get_word_separator(language) if get_base_language(language) in ("zh", "ja") else " "


def get_bleu_tokenizer(language: str) -> str:
    """sacreBLEU's default splits at spaces, and would score correct Japanese as 0."""
    if get_word_separator(language):
        return "13a"
    return "zh" if get_base_language(language) == "zh" else "char"


def _split_subtags(tag: str) -> list[str]:
    return re.split("[-_]", tag.lower())


def standardize_tag(tag: str) -> str:
    """Returns "" if `tag` identifies no language."""
    if not tag or (len(tag) == 2 and locale.normalize(tag).startswith(f"{tag}_")):
        return tag
    is_language = langcodes.tag_is_valid(tag) and langcodes.Language.get(tag).language
    return langcodes.standardize_tag(tag, macro=True) if is_language else ""


def _is_language_suffix(tag: str) -> bool:
    if _COMMON_SUFFIXES.fullmatch(tag.lower()):
        return False
    # `zh-cn` is a language and a region, but `en-de` and `eng-deu` are language pairs.
    if re.fullmatch("[a-z]{2,3}[-_][a-z]{2,3}|[A-Z]{2}[-_][A-Z]{2}", tag):
        return "_".join(_split_subtags(tag)) in locale.locale_alias and bool(standardize_tag(tag))
    is_tag = re.fullmatch("[A-Za-z]{2,3}([-_][A-Za-z]{4})?([-_]([A-Za-z]{2}|[0-9]{3}))?", tag)
    return bool(is_tag and standardize_tag(tag))


def _detect_by_script(lines: Iterable[str]) -> str:
    letters = regex.sub(r"[^\p{L}\p{M}]+", "", "".join(lines))
    scripts = _SCRIPTS_WITHOUT_SPACES.items()
    counts = {language: regex.subn(script, "", letters)[1] for language, script in scripts}
    if sum(counts.values()) <= _MIN_SCRIPT_FRACTION * len(letters):
        return ""
    if counts["ja"] > _MIN_SCRIPT_FRACTION * counts["zh"]:  # Japanese has Han characters too.
        counts["ja"] += counts.pop("zh")
    return max(counts, key=counts.__getitem__)
