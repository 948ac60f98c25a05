"""Turns a client's tools, of every kind, into functions for the model, and maps the model's calls back to them."""

import json
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenkeep import Completion
from tokenkeep.events import Notice
from tokenkeep.parsing.bodies.json import encodable, load

from ..core import limits
from ..core.conversation import ToolChoice, Tools
from ..core.messages import Message
from ..errors import bad_request
from .body import Fields, object_in, objects_in, string_in

_DEFER = "defer_loading"
_INPUT = "input"
_DEFAULT_NAMESPACE = "functions"
_BARE: Fields = {}


class ClientTool(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    """A request's tools. A toolset must not change once it is read, since it is cached and later requests share it."""

    def __init__(self, given: bytes = b"[]") -> None:
        self.given = given
        """The client's list, as JSON."""
        self.tools = Tools()
        self.deferred = Tools()
        self._by_name: dict[str, ClientTool] = {}
        self._hosted: list[str] = []
        self._functions: dict[str, Fields] = {}
        self._may_defer: set[str] = set()

    @property
    def warnings(self) -> list[Notice]:
        if not self._hosted:
            return []
        names = ", ".join(dict.fromkeys(self._hosted))
        return [Notice("tool_not_offered", f"the model was not offered these, which only their host defines: {names}")]

    def called(self, name: str) -> ClientTool:
        """The client's tool for the name that the model wrote."""
        return self._by_name.get(name) or ClientTool(name)

    def echo(self, name: str, arguments: str) -> str:
        """A call's arguments, as they are read when the client sends the call back."""
        return custom_arguments(custom_input(arguments)) if self.called(name).is_custom else arguments

    def defer(self) -> None:
        """Takes the tools with `defer_loading` out of the prompt, if the model is left a tool to search for them."""
        has_hosted_search = any(name.startswith("tool_search") for name in self._hosted)
        if has_hosted_search or self._may_defer == self._functions.keys():
            return
        tools, self.tools = self.tools, Tools()
        for tool, place in zip(tools.definitions, tools.places, strict=True):
            group = self.deferred if tool["function"]["name"] in self._may_defer else self.tools
            group.definitions.append(tool)
            group.places.append(place)

    def with_definitions(self, messages: tuple[Message, ...], references: dict[int, list[str]]) -> tuple[Message, ...]:
        """Append to each tool result the definitions of the tools that it refers to. An unknown tool is only named."""
        if not references:
            return messages
        shown, length = list(messages), 0
        for index, names in references.items():
            result, lines = messages[index], [self._describe(name) for name in dict.fromkeys(names)]
            length += sum(map(len, lines))
            if length > limits.REFERENCED_CHARACTERS:  # a short body could ask for a long tool again and again
                problem = f"the tools that results refer to have more than {limits.REFERENCED_CHARACTERS:,} characters"
                raise bad_request(result.where, problem)
            listing = "\n".join(["<tools>", *lines, "</tools>"])
            shown[index] = replace(result, text=f"{result.text}\n{listing}" if result.text else listing)
        return tuple(shown)

    def check_resumed(self, resumed: Completion | None) -> None:
        """Refuse to resume inside a custom tool's call: its input can be decoded only from the whole arguments."""
        if not resumed or not resumed.calls or not self.called(resumed.calls[-1].name).is_custom:
            return
        try:
            json.loads(resumed.calls[-1].arguments)
        except (ValueError, RecursionError):
            problem = "these end inside the input of a custom tool: leave out that call's tokens"
            raise bad_request("resume_token_ids", problem) from None

    def add(self, tool: Fields, where: str, namespace: str | None = None) -> None:
        """A tool in the shape of the Responses API."""
        kind = string_in(tool, "type", where)
        if kind == "function":
            self.add_function({key: value for key, value in tool.items() if key != "type"}, where, namespace)
        elif kind == "custom":
            self.add_custom(tool, where, namespace)
        elif kind == "namespace" and namespace is None:
            self._add_namespace(tool, where)
        elif namespace is None and "function" not in tool:
            self.add_hosted(kind)
        else:
            raise bad_request(f"{where}.type", f"expected function or custom, not {kind!r:.40}")

    def add_function(self, function: Fields, where: str, namespace: str | None = None, outer: Fields = _BARE) -> None:
        """`outer` is the object around the function in a chat request. Its keys are kept: some templates print them."""
        string_in(function, "description", where, default="")
        object_in(function, "parameters", where)
        self._offer(function, ClientTool(_name(function, where), namespace), where, outer)

    def add_custom(self, tool: Fields, where: str, namespace: str | None = None) -> None:
        text = {"type": "string", "description": _describe_input(object_in(tool, "format", where), f"{where}.format")}
        parameters = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        name, description = _name(tool, where), string_in(tool, "description", where, default="")
        function = {"name": name, "description": description, "parameters": parameters}
        self._offer(function, ClientTool(name, namespace, is_custom=True), where)

    def add_hosted(self, name: str) -> None:
        self._hosted.append(name)

    def choice(self, given: str | Fields, *, parallel: bool) -> ToolChoice:
        """OpenAI's `tool_choice`, in chat's shape or that of Responses."""
        fields = flattened(given) if isinstance(given, dict) else {}
        match fields or given:
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode=mode, parallel=parallel)
            case {"type": "function" | "custom", "name": str()}:
                return ToolChoice(mode="required", names=self.chosen(fields, "tool_choice"), parallel=parallel)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode}:
                allowed = objects_in(fields, "tools", "tool_choice")
                names = [name for tool, where in allowed for name in self._allowed(flattened(tool), where)]
                if not names and mode == "required":
                    raise bad_request("tool_choice", "a call is required, but no tool that is offered is allowed")
                return ToolChoice(mode=mode if names else "none", names=tuple(names), parallel=parallel)
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                raise bad_request("tool_choice", f"{kind!r:.40} is a hosted tool, which the model is not offered")
        raise bad_request("tool_choice", "expected auto, none, required, a tool by name, or allowed_tools with a mode")

    def chosen(self, entry: Fields, where: str) -> tuple[str, ...]:
        """The model's names for the tool that `entry` chooses.

        A bare name also finds a tool inside a namespace, since `tool_choice` has no field for the namespace.
        """
        wanted = _name(entry, where)
        exact = flat_name(wanted, string_in(entry, "namespace", where, default=""))
        if wanted in self._hosted and exact not in self._by_name:
            raise bad_request(where, f"{wanted!r} is a hosted tool, which the model is not offered")
        if exact in self._by_name or "namespace" in entry:
            return (exact,)
        return tuple(name for name, tool in self._by_name.items() if tool.name == wanted) or (exact,)

    def _add_namespace(self, tool: Fields, where: str) -> None:
        functions = self.tools.definitions
        namespace, first = _name(tool, where), len(functions)
        for member, path in objects_in(tool, "tools", where):
            self.add(member, path, namespace)
        about = string_in(tool, "description", where, default="")
        # Only the first tool gets the description, which may be a server's whole manual.
        if about and functions[first:]:
            function = functions[first]["function"]
            function["description"] = f"About {namespace}: {about}\n\n{function.get('description', '')}".strip()

    def _offer(self, function: Fields, tool: ClientTool, where: str, outer: Fields = _BARE) -> None:
        name = flat_name(tool.name, tool.namespace)
        if self._by_name.setdefault(name, tool) != tool:
            raise bad_request(f"{where}.name", f"the model would know this tool and another both as {name!r}")
        function = function | {"name": name}
        definition = outer | {"type": "function", "function": function}
        for fields in definition, function:
            if fields.get(_DEFER) is True:
                del fields[_DEFER]  # a template would print it, or leave out a tool that we mean to show
                self._may_defer.add(name)
        self.tools.definitions.append(definition)
        self.tools.places.append(where.removesuffix(".function"))
        self._functions.setdefault(name, function)

    def _describe(self, name: str) -> str:
        function = self._functions.get(name, {"name": name})
        shown = {key: function[key] for key in ("name", "description", "parameters") if key in function}
        return json.dumps(shown, ensure_ascii=False)

    def _allowed(self, entry: Fields, where: str) -> list[str]:
        kind = string_in(entry, "type", where)
        if kind == "namespace":
            namespace = _name(entry, where)
            return [name for name, tool in self._by_name.items() if tool.namespace == namespace]
        return list(self.chosen(entry, where)) if kind in ("function", "custom") else []


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return namespace + name if namespace.endswith("_") else f"{namespace}__{name}"


def flattened(entry: Fields) -> Fields:
    """Chat nests a tool's or a choice's fields under the name of its type, and Responses does not."""
    kind = entry.get("type")
    inner = entry.get(kind) if isinstance(kind, str) else None
    return {"type": kind, **inner} if isinstance(inner, dict) else entry


def custom_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """A custom tool's input: `{"input": "ls"}` gives `ls`.

    Any other arguments are returned unchanged, so that a call which was cut off does not look whole.
    """
    value: Any = load(arguments)
    if isinstance(value, dict) and list(value) == [_INPUT] and isinstance(value[_INPUT], str):
        return encodable(value[_INPUT])
    return arguments


def _name(tool: Fields, where: str) -> str:
    if not (name := string_in(tool, "name", where)):
        raise bad_request(f"{where}.name", "this is empty")
    return name


def _describe_input(format: Fields, where: str) -> str:
    match flattened(format):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return f"The tool's whole input, as plain text that fits this {syntax} grammar:\n{definition}"
        case other if other.get("type", "text") == "text":
            return "The tool's whole input, as plain text."
    raise bad_request(where, "expected type text, or grammar with its syntax and definition")
