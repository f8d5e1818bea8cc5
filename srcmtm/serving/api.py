"""The routes of LibreTranslate's API."""

import asyncio
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from srcmtm.common.errors import SrcmtmError
from srcmtm.documents.document import PartlyTranslatedError
from srcmtm.documents.formats import FORMAT_BY_SUFFIX, get_format, parse_document
from srcmtm.serving.admission import AdmissionController, AdmissionRules
from srcmtm.serving.batching import BatchOptions, NBest, RequestBatcher
from srcmtm.serving.downloads import DownloadCache
from srcmtm.serving.languages import (
    LanguagePair,
    LanguageRouter,
    describe_language,
    is_auto,
    rank_languages,
)
from srcmtm.serving.parameters import RequestParameters, Upload
from srcmtm.serving.responses import EXCEPTION_HANDLERS, make_json_response
from srcmtm.text.lines import encode_lines, normalize_nfc, read_blocks

_MAX_ALTERNATIVES = 10
_MAX_LARGE_DOWNLOADS = 128  # The download cache's capacity, as a multiple of max_bytes.
_MAX_FILE_NAME_LENGTH = 100
_FILE_SUFFIXES = [".txt", *FORMAT_BY_SUFFIX]

type Batchers = Mapping[LanguagePair, RequestBatcher]


def create_app(batchers: Batchers, rules: AdmissionRules, origins: Sequence[str] = ()) -> Starlette:
    api, guard = _Endpoints(batchers, rules), AdmissionController(rules).guard
    routes = [
        Route("/translate", guard(api.translate), methods=["POST"]),
        Route("/detect", guard(api.detect), methods=["POST"]),
        Route("/translate_file", guard(api.translate_file), methods=["POST"]),
        Route("/download_file/{key}", api.download_file),
        Route("/languages", api.get_languages),
        Route("/frontend/settings", api.get_settings),
        Route("/health", api.get_health),
        Route("/suggest", api.suggest, methods=["POST"]),
    ]
    cors = Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    middleware = [cors] if origins else []
    return Starlette(routes=routes, middleware=middleware, exception_handlers=EXCEPTION_HANDLERS)


class _Endpoints:
    def __init__(self, batchers: Batchers, rules: AdmissionRules) -> None:
        self._batchers, self._router, self._rules = batchers, LanguageRouter(batchers), rules
        self._languages = {code: describe_language(code) for code in self._router.languages}
        self._downloads = DownloadCache(_MAX_LARGE_DOWNLOADS * rules.max_bytes)

    async def translate(self, _: Request, parameters: RequestParameters) -> Response:
        (texts, is_list), source = parameters.get_texts(), parameters.get_string("source")
        pairs = self._router.find_pairs(source, parameters.get_string("target"))
        routes = [pairs[0] if pairs else None] * len(texts)
        markup = parameters.get_string("format", "text")
        alternative_count = min(parameters.get_count("alternatives"), _MAX_ALTERNATIVES)
        if markup not in ("text", "html"):
            raise SrcmtmError("format must be text or html")
        size = sum(len(text.encode(errors="replace")) for text in texts)
        if (1 + alternative_count) * size > self._rules.max_bytes:  # Each costs a translation.
            limit = self._rules.max_bytes // (1 + alternative_count)
            detail = f"with alternatives={alternative_count}, the limit for q is {limit:,} bytes"
            raise HTTPException(413, detail)
        body: dict[str, list[Any]] = {}
        if is_auto(source):
            detections = await self._router.detect(texts, "q", pairs)
            routes = [  # Scripts and styles are detected as English, so HTML is always translated.
                pair if markup == "html" or detection.language == pair.source else None
                for detection, pair in detections
            ]
            body["detectedLanguage"] = [detection.to_json() for detection, _ in detections]
        options = BatchOptions(markup, 1 + alternative_count)
        results = await self._translate_texts(texts, routes, options)
        body["translatedText"] = [nbest[0] for nbest in results]
        if alternative_count:
            body["alternatives"] = [nbest[1:] for nbest in results]
        return make_json_response(body if is_list else {key: body[key][0] for key in body})

    async def detect(self, _: Request, parameters: RequestParameters) -> Response:
        text = "\n".join(parameters.get_texts()[0])
        (ranking,) = await rank_languages([text], self._router.languages)
        ranking.sort(key=lambda detection: -detection.probability)
        return make_json_response([detection.to_json() for detection in ranking])

    async def translate_file(self, request: Request, parameters: RequestParameters) -> Response:
        upload = parameters.get_upload()
        name = re.sub(r"[^\w.-]", "_", upload.name)[-_MAX_FILE_NAME_LENGTH:]
        if PurePath(upload.name).suffix.lower() not in _FILE_SUFFIXES:
            raise SrcmtmError(f"the file's name must end in one of {', '.join(_FILE_SUFFIXES)}")
        data, body, source = upload.data, {}, parameters.get_string("source")
        if pairs := self._router.find_pairs(source, parameters.get_string("target")):
            try:
                data = await self._translate_upload(upload, pairs, is_auto(source))
            except PartlyTranslatedError as error:
                data, body = error.document.encode(), {"error": str(error)}
        url = request.url_for("download_file", key=quote(self._downloads.add(name, data)))
        return make_json_response(body | {"translatedFileUrl": str(url)}, 400 if body else 200)

    async def download_file(self, request: Request) -> Response:
        return self._downloads.make_response(request.path_params["key"])

    async def get_languages(self, _: Request) -> Response:
        pairs = self._router.pairs
        entries = [
            entry | {"targets": [pair.target for pair in pairs if pair.source == code]}
            for code, entry in self._languages.items()
        ]
        return make_json_response(entries)

    async def get_settings(self, _: Request) -> Response:
        source, target = map(self._languages.get, self._router.pairs[0])
        settings = {
            # An escaped character takes up to 12 bytes, and the other parameters need space too.
            "charLimit": self._rules.max_bytes // 16,
            "frontendTimeout": 500,  # The debounce delay for typing, in milliseconds.
            "apiKeys": self._rules.api_key is not None,
            "keyRequired": self._rules.api_key is not None,
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": _FILE_SUFFIXES,
            "language": {"source": source, "target": target},
        }
        return make_json_response(settings)

    async def get_health(self, _: Request) -> Response:
        return make_json_response({"status": "ok"})

    async def suggest(self, _: Request) -> Response:
        raise HTTPException(403, "this server stores no suggestions")

    async def _translate_texts(
        self, texts: list[str], routes: list[LanguagePair | None], options: BatchOptions
    ) -> list[NBest]:
        """Copies a text whose route is None. Plain text goes by line, as in LibreTranslate."""
        translations = [[text] for text in texts]
        for pair in dict.fromkeys(filter(None, routes)):
            lines_by_index = {
                index: text.split("\n") if options.markup == "text" else [text]
                for index, text in enumerate(texts)
                if routes[index] == pair
            }
            all_lines = list(chain.from_iterable(lines_by_index.values()))
            results = iter(await self._batchers[pair].try_translate(all_lines, options))
            for index, lines in lines_by_index.items():
                name = f"text {index + 1} of q"
                translations[index] = _join_lines(islice(results, len(lines)), name)
        return translations

    async def _translate_upload(
        self, upload: Upload, pairs: list[LanguagePair], detects: bool
    ) -> bytes:
        pair = pairs[0]
        if not (kind := get_format(upload.name)):
            blocks = read_blocks(io.BytesIO(upload.data), "the file", _normalize_file_line)
            lines = await asyncio.to_thread(list, chain.from_iterable(blocks))
            pair = await self._detect_pair(lines, pairs) if detects else pair
            results = await self._batchers[pair].try_translate(lines, BatchOptions())
            return encode_lines(nbest[0] for nbest in _raise_on_error(results, "the file"))
        arguments = upload.data, kind, pair.target
        if detects:
            segments = (await asyncio.to_thread(parse_document, *arguments)).segments
            pair = await self._detect_pair(segments, pairs)
        document = await asyncio.to_thread(parse_document, *arguments, pair.source)
        options = BatchOptions(document.markup)
        results = await self._batchers[pair].try_translate(document.segments, options)
        best = [result if isinstance(result, SrcmtmError) else result[0] for result in results]
        return (await asyncio.to_thread(document.render, best)).encode()

    async def _detect_pair(self, segments: list[str], pairs: list[LanguagePair]) -> LanguagePair:
        ((_, pair),) = await self._router.detect(["\n".join(segments)], "the file", pairs)
        return pair


def _normalize_file_line(line: str) -> str:
    """Keeps indents and tabs."""
    return normalize_nfc(line.removeprefix("\ufeff").removesuffix("\r"))


def _raise_on_error(results: Iterable[NBest | SrcmtmError], name: str) -> list[NBest]:
    lines = []
    for line_number, result in enumerate(results, 1):
        if isinstance(result, SrcmtmError):
            raise SrcmtmError(f"{name}, line {line_number}: {result}")
        lines.append(result)
    return lines


def _join_lines(results: Iterable[NBest | SrcmtmError], name: str) -> NBest:
    """A line with fewer hypotheses than the others repeats its best one."""
    if len(lines := _raise_on_error(results, name)) == 1:
        return lines[0]
    ranks = range(max(map(len, lines)))
    return ["\n".join([line[rank if rank < len(line) else 0] for line in lines]) for rank in ranks]
