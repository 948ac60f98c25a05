"""Tools in a form that the template shows."""

import json
from contextlib import suppress
from typing import Any

from ..core.cancellation import stop_if_abandoned
from ..core.conversation import Tool
from ..core.messages import join_texts
from .samples import SAMPLE_NAME, SAMPLE_QUESTION, SAMPLE_TOOL, Attempt, sample_tool
from .schemas import COMBINING, Schema, parts_of, simplify, spell_out, words_of

_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
_PROBE = "probe_name"


class ToolFitter:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.shows_tools = SAMPLE_NAME in self._try(SAMPLE_TOOL)
        self._wants_all_fields = not self._try({"type": "function", "function": {"name": SAMPLE_NAME}})
        self._dropped = {keyword for keyword in COMBINING if _PROBE not in self._try(_sample_with(keyword))}

    def fit(self, tool: Tool, *, defensive: bool) -> Tool:
        """The tool in a form that the template shows.

        It is test-rendered only if it combines schemas, or `defensive`.
        """
        if self._wants_all_fields:
            tool = tool | {"function": {"description": "", "parameters": _NO_PARAMETERS} | tool["function"]}
        if not self.shows_tools:
            return tool
        schema = tool["function"].get("parameters", _NO_PARAMETERS)
        loses_parts = bool(self._dropped) and any(self._dropped & each.keys() for each in parts_of(schema))
        # Many templates read only the `properties` at the top.
        combines = loses_parts or any(keyword in schema for keyword in COMBINING)
        if not combines and not defensive:
            return tool
        stop_if_abandoned()
        words = words_of(schema) if combines else set()
        forms = [] if loses_parts else [schema]
        with suppress(RecursionError):
            simple = simplify(schema, self._dropped)
            forms += [simple, spell_out(simple)]
        taken = []
        for form in forms:
            if text := self._try(_with(tool, parameters=form)):
                if all(word in text or json.dumps(word)[1:-1] in text for word in words):
                    return tool if form is schema else _with(tool, parameters=form)
                taken.append(form)
        # No form shows the whole schema, so put it in the description, which any template that shows tools shows.
        written = f"Parameters, as JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
        description = join_texts(tool["function"].get("description", ""), written)
        return _with(tool, description=description, parameters=taken[0] if taken else _NO_PARAMETERS)

    def _try(self, tool: Tool) -> str:
        return self._attempt([SAMPLE_QUESTION.as_chat()], [tool])


def _sample_with(keyword: str) -> Tool:
    text = {"type": "string", "description": "Text."}
    inner = {"type": "object", "description": "An object.", "properties": {_PROBE: text}}
    if keyword != "$ref":
        return sample_tool(value={"description": "A value.", keyword: [inner, text]})
    tool = sample_tool(value={"description": "A value.", "$ref": "#/$defs/Inner"})
    tool["function"]["parameters"]["$defs"] = {"Inner": inner}
    return tool


def _with(tool: Tool, /, **fields: Any) -> Tool:
    return tool | {"function": tool["function"] | fields}
