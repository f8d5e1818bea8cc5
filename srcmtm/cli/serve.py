"""srcmtm serve"""

import importlib
import logging
import os
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from srcmtm.cli import options
from srcmtm.common.errors import SrcmtmError
lazy from srcmtm.serving.admission import AdmissionRules
lazy from srcmtm.serving.api import create_app
lazy from srcmtm.serving.languages import LanguagePair
lazy from srcmtm.serving.models import create_batchers
lazy from srcmtm.serving.server import Server, get_url, open_listener
lazy from srcmtm.text.languages import find_language, get_base_language, parse_language
lazy from srcmtm.translation.translator import Translator

_KEY_VARIABLE = "SRCMTM_API_KEY"
_log = logging.getLogger("srcmtm")

Languages = Annotated[
    list[str] | None, Option(help="The code that clients use: give it once, or for each model.")
]


@options.add_decoding_flags
def run_command(
    decoding: dict[str, Any],
    model: Annotated[list[str], Option(help="A model. Repeat it to serve several language pairs.")],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects any free port.")] = 5000,
    api_key: Annotated[
        str | None, Option(help=f"A key that clients must send. By default ${_KEY_VARIABLE}.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="An origin whose pages may call the server, or * for all.")
    ] = None,
    max_bytes: Annotated[int, Option(min=1, help="The maximum size of a request.")] = 1 << 20,
    max_queue: Annotated[int, Option(min=1, help="The limit on queued or running requests.")] = 512,
    src_lang: Languages = None,
    tgt_lang: Languages = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Serve models over HTTP, with the API of LibreTranslate.

    \b
    Example:
      srcmtm serve --model runs/en-de --model runs/en-fr --port 5000
    """
    try:  # Reports a missing package before the model loads.
        for name in ("srcmtm.serving.api", "srcmtm.serving.server"):
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SrcmtmError(f"serve needs {error.name}: pip install 'srcmtm[serve]'") from None
    # typer would read an empty variable as no key, and leave the server unauthenticated.
    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if api_key == "":
        raise SrcmtmError(f"the API key is empty: check --api-key and {_KEY_VARIABLE}")
    if "markup" in decoding:
        raise SrcmtmError("--markup does not apply to serve: each request specifies its format")
    rows = _broadcast_flags(model, src_lang or [None], tgt_lang or [None])
    with open_listener(host, port) as listener:
        translators: dict[LanguagePair, Translator] = {}
        for name, source, target in rows:
            translator = options.load_translator(name, device, precision, threads, source, target)
            metadata, is_single = translator.metadata, len(rows) == 1
            pair = LanguagePair(
                _resolve_language(source, metadata.source_language, "--src-lang", is_single),
                _resolve_language(target, metadata.target_language, "--tgt-lang", is_single),
            )
            if translators.setdefault(pair, translator) is not translator:
                raise SrcmtmError(f"two models translate {pair}: give one --model for each pair")
        batchers = create_batchers(translators, decoding)
        rules = AdmissionRules(max_bytes, max_queue, api_key)
        app = create_app(batchers, rules, allow_origin or ())
        server = Server(app, listener)
        server.stop_on_signals()
        access = "with an API key" if api_key else "with no API key"
        _log.info(f"serving {', '.join(map(str, batchers))} at {get_url(listener)} {access}")
        _log.setLevel(logging.ERROR)  # A warning about a document may quote its text.
        server.run_until_stopped()


def _broadcast_flags(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    row_count = max(map(len, columns))
    if any(len(column) not in (1, row_count) for column in columns):
        raise SrcmtmError(f"give each of --model, --src-lang and --tgt-lang 1 or {row_count} times")
    return [tuple(column[index % len(column)] for column in columns) for index in range(row_count)]


def _resolve_language(requested: str | None, stored: str, flag: str, can_override: bool) -> str:
    """Among several models, a flag that selects one's language must not relabel another."""
    language, override = find_language(stored), requested and parse_language(requested, flag)
    is_variant = get_base_language(override or "") == get_base_language(language)
    if override and (can_override or is_variant or not language):
        return override
    if language:
        return language
    raise SrcmtmError(f"the model does not name its languages, which clients need: give {flag}")
