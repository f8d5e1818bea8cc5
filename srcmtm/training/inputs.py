"""Resolving the data settings into corpus files, a dev set and a language pair."""

from dataclasses import replace
from pathlib import Path

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.corpus import Corpus, CorpusFiles, ParallelLines
from srcmtm.data.dev_set import read_dev_files
from srcmtm.text.languages import choose_language, parse_language
from srcmtm.training.settings import DataSettings


def get_training_files(data: DataSettings) -> CorpusFiles:
    """Also runs every check of the training and dev settings that needs no file content."""
    if not (data.src or data.tgt or data.input):
        formats = "TSV, CSV, TMX, PO or XLIFF"
        raise SrcmtmError(f"there is no corpus: give --src and --tgt, or --input ({formats})")
    if len(data.src) != len(data.tgt):
        raise SrcmtmError(
            f"each --src needs its own --tgt, but there are {len(data.src)} of --src "
            f"and {len(data.tgt)} of --tgt"
        )
    files = CorpusFiles(data.src, data.tgt, data.input, parse_languages(data), data.columns)
    files.check_existence()
    get_dev_files(data).check_existence()
    return files


def get_dev_files(data: DataSettings) -> CorpusFiles:
    if bool(data.dev_src) != bool(data.dev_tgt):
        raise SrcmtmError(f"--dev-{'tgt' if data.dev_src else 'src'} is missing")
    src, tgt, bilingual = ([p] if p else [] for p in (data.dev_src, data.dev_tgt, data.dev_input))
    return CorpusFiles(src, tgt, bilingual, columns=data.columns)


def read_dev_set(data: DataSettings, corpus: Corpus) -> ParallelLines | None:
    if not (data.dev_src or data.dev_input):
        return None
    files = get_dev_files(data)._replace(languages=corpus.languages, version=corpus.files.version)
    return read_dev_files(files)


def parse_languages(data: DataSettings) -> tuple[str, str]:
    source = data.src_lang and parse_language(data.src_lang, "--src-lang")
    return source, data.tgt_lang and parse_language(data.tgt_lang, "--tgt-lang")


def resolve_languages(
    data: DataSettings, corpus: Corpus, dev: ParallelLines, inherited: tuple[str, str]
) -> DataSettings:
    """The precedence is: flags, corpus, dev file names, `inherited`, the script of the text."""
    source, target = (
        choose_language(corpus.languages[side], Path(name), inherited[side], flag, dev[side])
        for side, name, flag in ((0, data.dev_src, "--src-lang"), (1, data.dev_tgt, "--tgt-lang"))
    )
    return replace(data, src_lang=source, tgt_lang=target)
