"""A template as `transformers` compiles it, without two costs that grow with a conversation.

`apply_chat_template` copies all messages twice, to make plain JSON of them, which ours are. And Jinja's sandbox works
out anew, each time, whether a template may read an attribute.
"""

from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...core.cancellation import stop_if_abandoned
from ...core.conversation import Tool
from ...core.messages import without_nulls
from ..samples import TemplateMessage

_OF_DICT = frozenset(dir(dict))
_HARMLESS = frozenset(("strip", "lstrip", "rstrip", "split", "startswith", "endswith"))
_DATA = frozenset((str, int, bool, list, dict, type(None)))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class _Compiler(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """`message.role` is most of what a template does, so it takes no call."""
        if node.attr in _OF_DICT:
            super().visit_Getattr(node, frame)
            return
        key = repr(node.attr)
        self.write(f"(held[{key}] if type(held := ")
        self.visit(node.node, frame)
        self.write(f") is dict and {key} in held else environment.getattr(held, {key}))")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        """Some templates go through all messages for each message, which can take minutes."""
        self.writeline("environment.stop_if_abandoned()")
        super().visit_For(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        """`text.strip()` and its like are a good part of the rest."""
        method = node.node
        is_positional = not (forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs)
        if not (is_positional and isinstance(method, nodes.Getattr) and method.attr in _HARMLESS):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write(f"environment.call_method(context, {method.attr!r}")
        for argument in method.node, *node.args:
            self.write(", ")
            self.visit(argument, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Allows and refuses just what its base does."""

    code_generator_class = _Compiler
    stop_if_abandoned = staticmethod(stop_if_abandoned)

    def __init__(self, like: ImmutableSandboxedEnvironment) -> None:
        extensions = [type(extension) for extension in like.extensions.values()]
        super().__init__(trim_blocks=like.trim_blocks, lstrip_blocks=like.lstrip_blocks, extensions=extensions)
        self.filters, self.tests, self.globals = like.filters, like.tests, like.globals
        self._allowed: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _OF_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._allowed and type(value := getattr(obj, attribute, ...)) in _DATA:
            return value
        return super().getattr(obj, attribute)

    def call_method(self, context: Context, name: str, obj: Any, *arguments: Any) -> Any:
        if type(obj) is str:
            return getattr(obj, name)(*arguments)
        return self.call(context, self.getattr(obj, name), *arguments)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # all that the answer depends on
        if key not in self._allowed and super().is_safe_attribute(obj, attr, value):
            self._allowed.add(key)
        return key in self._allowed


class QuickJinja:
    def __init__(self, tokenizer: Any, source: str) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._template = _Sandbox(_compile_jinja_template(source).environment).from_string(source)
        self._defaults = {"documents": None, "add_generation_prompt": False, **tokenizer.special_tokens_map}

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, variables: dict[str, Any]) -> str:
        return self._template.render(self._defaults | variables, messages=list(map(_as_given, messages)), tools=tools)


def _as_given(message: TemplateMessage) -> TemplateMessage:
    """As `apply_chat_template` gives it to a template."""
    if None in message.values():
        message = without_nulls(message)
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
