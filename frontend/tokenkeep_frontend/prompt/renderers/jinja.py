"""A Jinja template, applied as `transformers` applies it, but without two costs that grow with a conversation.

`apply_chat_template` copies all messages twice, to make plain JSON of them, which ours are. And Jinja's sandbox works
out anew, each time, whether a template may read an attribute. Together they make rendering four times as slow.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...core.cancellation import stop_if_abandoned
from ...core.conversation import Tool
from ...core.messages import without_nulls
from ..samples import SAMPLE_QUESTION, SAMPLE_TOOL, TemplateMessage, sample_call, sample_result
from ..spelling import Spelling

_OF_DICT = frozenset(dir(dict))
_DATA = frozenset((str, int, bool, list, dict, type(None)))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ANSWER: TemplateMessage = {"role": "assistant", "content": " An answer.\n"}
_RESULT = sample_result("A result.").as_chat()
_SAMPLE_TURNS = (
    [_ANSWER],
    *([_ANSWER | {key: "A thought."}] for key in _REASONING_KEYS),
    *([Spelling().of(sample_call()) | {"content": content}, _RESULT] for content in ("", None)),
)


class Jinja:
    name = "Jinja"
    renders_messages_apart = True

    def __init__(self, tokenizer: Any, *, bypass_class: bool) -> None:
        """Set `bypass_class` if the tokenizer's class would ignore the template.

        Other classes may prepare variables.
        """
        from transformers import PreTrainedTokenizerBase

        kind = PreTrainedTokenizerBase if bypass_class else type(tokenizer)
        self._apply = partial(kind.apply_chat_template, tokenizer, tokenize=False)
        self._defaults = {"documents": None, "add_generation_prompt": False, **tokenizer.special_tokens_map}
        self.code = self.source = str(tokenizer.get_chat_template(tools=[SAMPLE_TOOL]))
        self.quick: Template | None = None
        is_plain = kind.apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
        if is_plain and isinstance(tokenizer.chat_template, str):
            # The quick path relies on internals of transformers. A bad template is reported when it is used.
            with suppress(Exception):
                self.quick = _compile(self.source)
            if not self._agrees_with_transformers():
                self.quick = None

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        if not self.quick or arguments.get("continue_final_message"):
            return str(self._apply(messages, tools=tools, **arguments))
        variables = self._defaults | arguments
        variables.pop("continue_final_message", None)
        return self.quick.render(variables, messages=list(map(_as_given, messages)), tools=tools)

    def _agrees_with_transformers(self) -> bool:
        switches: tuple[dict[str, Any], ...] = ({}, {"add_generation_prompt": True, "enable_thinking": False})
        for turn, tools, variables in product(_SAMPLE_TURNS, (None, [SAMPLE_TOOL]), switches):
            messages = [SAMPLE_QUESTION.as_chat(), *turn]
            theirs = _text_or_none(partial(self._apply, messages, tools=tools, **variables))
            if _text_or_none(partial(self.render, messages, tools, variables)) != theirs:
                return False
        return True


class _Sandbox(ImmutableSandboxedEnvironment):
    """A faster sandbox that allows and refuses exactly what its base class does."""

    def __init__(self, like: ImmutableSandboxedEnvironment) -> None:
        extensions = [type(extension) for extension in like.extensions.values()]
        super().__init__(trim_blocks=like.trim_blocks, lstrip_blocks=like.lstrip_blocks, extensions=extensions)
        self.filters, self.tests, self.globals = like.filters | {"if_wanted": _if_wanted}, like.tests, like.globals
        self._allowed: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _OF_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._allowed and type(value := getattr(obj, attribute, ...)) in _DATA:
            return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # all that the answer depends on
        if key not in self._allowed and super().is_safe_attribute(obj, attr, value):
            self._allowed.add(key)
        return key in self._allowed


def _compile(source: str) -> Template:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _Sandbox(_compile_jinja_template(source).environment)
    tree = sandbox.parse(source)
    # Make each loop cancellable, since some templates are quadratic in the messages and can take minutes.
    for loop in tree.find_all(nodes.For):
        loop.iter = nodes.Filter(loop.iter, "if_wanted", [], [], None, None, environment=sandbox)
    return sandbox.from_string(tree)


def _if_wanted(items: Any) -> Any:
    stop_if_abandoned()
    return items


def _as_given(message: TemplateMessage) -> TemplateMessage:
    """The message as `apply_chat_template` would pass it to a template."""
    if None in message.values():
        message = without_nulls(message)
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _text_or_none(render: Callable[[], Any]) -> Any:
    with suppress(Exception):  # a template is a program, and can raise anything
        return render()
    return None
