"""The `sglang` path: SGLang's own detectors, with their text traced back to the ledger's bytes."""

from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

from ..declarations import Block, literals
from ..events import Notice, Text, TextKind
from ..families import TOOL_FORMATS
from ..formats import Format
from ..ledger import Ledger
from ..marks import CallStart, Ending, Mark, Parser, Rest, Run
from ..options import Options
from ..vocabulary import Vocabulary
from .pen import Pen
from .start import Start, find_start

_CLOSING_EOS = b"<|call|>"
"""The one EOS that a detector must see, since it also closes a call."""


def sglang_factory(
    vocabulary: Vocabulary, options: Options, format: Format, prompt_ids: Sequence[int]
) -> Callable[[Ledger], Parser]:
    markers: tuple[str, ...] = ()
    if options.reasoning_parser:
        detector = ReasoningParser(_family(options.reasoning_parser), tokenizer=vocabulary.tokenizer).detector
        markers = detector.think_start_token, detector.think_end_token
    block = Block(markers[0], markers[1]) if len(literals(markers)) == 2 else None
    start = find_start(vocabulary, options, Format(block, format.calls), prompt_ids)
    return partial(SglangParser, options, start, literals(markers))


def _family(name: str) -> str:
    if name.startswith("{"):
        raise ValueError("the sglang path takes only SGLang's parsers, and no declaration")
    return name.partition(":")[0]


def _installed_name(name: str) -> str:
    """SGLang drops aliases. For a tool-call parser that it lacks, this finds one with the same declaration."""
    installed = FunctionCallParser.ToolCallParserEnum
    if _family(name) in installed:
        return _family(name)
    alike = [other for other, calls in TOOL_FORMATS.items() if other in installed and calls == TOOL_FORMATS.get(name)]
    # Families that write alike can have different detectors: `qwen25` is `qwen` rather than `hermes`.
    return max(alike, key=name.startswith, default=name)


class SglangParser:
    """Feeds SGLang's detectors one token at a time, since their results depend on how tokens are grouped."""

    def __init__(self, options: Options, start: Start, markers: tuple[bytes, ...], ledger: Ledger) -> None:
        self.at_rest: Rest | None = None
        self._ledger = ledger
        self._reasoning: Any = None
        self._calls: Any = None
        tokenizer = ledger.vocabulary.tokenizer
        if options.reasoning_parser and options.separate_reasoning:
            self._reasoning = ReasoningParser(
                _family(options.reasoning_parser),
                # None leaves it to the detector, where the prompt says nothing.
                force_reasoning=start.place == "reasoning" or (False if start.after_block else None),
                tokenizer=tokenizer,
                tool_call_parser_active=bool(options.tools),
            )
        if options.tool_call_parser:
            tools = [Tool(**tool) for tool in options.tools]
            parser = FunctionCallParser(tools, _installed_name(options.tool_call_parser), tokenizer)
            self._calls = parser if options.tools else None
        self._pen = Pen(ledger, options, visible=markers)
        self._tokens_fed = 0
        self._fed = 0
        self._in_call = False

    def feed(self, limit: int, ending: Ending | None) -> list[Mark]:
        offsets, pen = self._ledger.offsets, self._pen
        if ending == "token":
            pen.show_last_token()
        while self._tokens_fed + 1 < len(offsets) and offsets[self._tokens_fed + 1] <= limit:
            self._tokens_fed += 1
            self._read(offsets[self._tokens_fed], last=False)
        if ending:
            self._read(limit, last=True)
            pen.mark("markup", limit)
        marks, pen.marks = pen.marks, []
        return marks

    def _read(self, end: int, *, last: bool) -> None:
        text, used = utf_8_decode(self._ledger.raw[self._fed : end], "replace", last)
        self._fed += used
        if not self._reasoning and not self._calls:
            self._pen.say("content", self._fed)
            return
        if last and self._calls and self._ledger.raw[end:] == _CLOSING_EOS:
            text += _CLOSING_EOS.decode()
        try:
            self._detect(text, last=last)
        except Exception as error:  # whatever a detector does, the tokens must come through
            self._reasoning = self._calls = None
            message = f"SGLang's parser failed, and the rest is left in the content: {type(error).__name__}: {error}"
            self._pen.marks.append(Notice("malformed_call", message))
            self._pen.mark("failed_call", self._fed)

    def _detect(self, text: str, *, last: bool) -> None:
        if self._reasoning:
            results = [self._reasoning.parse_stream_chunk(text)] if text else []
            results += [self._reasoning.parse_stream_end()] if last else []
            self._trace("reasoning", "".join(reasoning or "" for reasoning, _ in results))
            text = "".join(answer or "" for _, answer in results)
        if not self._calls:
            self._trace("content", text)
            return
        results = [self._calls.parse_stream_chunk(text)] if text else []
        if last:
            # A detector reports one thing for each chunk, so it may be behind when the chunks run out.
            while any(result := self._calls.parse_stream_chunk("")) and result not in results:
                results.append(result)
            results.append(self._calls.parse_stream_end())
        for content, items in results:
            self._trace("content", content or "")
            for item in items:
                self._call(item)

    def _call(self, item: Any) -> None:
        pen = self._pen
        if item.name:
            pen.marks.append(CallStart(item.name))
            self._in_call = True
        if self._in_call:
            pen.marked = self._fed
            pen.marks.append(Run("tool_call", self._fed, item.parameters or ""))

    def _trace(self, kind: TextKind, text: str) -> None:
        """Mark the bytes that a detector's text came from, so that stops and tokens follow it."""
        if not text:
            return
        raw, pen, wanted = self._ledger.raw, self._pen, text.encode()
        follows_on = raw.startswith(wanted, pen.marked, self._fed)
        start = pen.marked if follows_on else raw.rfind(wanted, pen.marked, self._fed)
        if start < 0:
            pen.marks.append(Text(kind, text, pen.marked, pen.marked))
        else:
            pen.mark("markup", start)
            pen.say(kind, start + len(wanted))
