"""Messages in an order of roles that the template takes.

Each is added as it is if the template shows a sample of the resulting shape. That depends only on what came before,
so a conversation that grows keeps its beginning.
"""

from msgspec.structs import replace

from ...core.cancellation import stop_if_abandoned
from ...core.messages import Assistant, Developer, Message, System, ToolResult, User, calls_of, join_texts
from .needs import Needs
from .shapes import letter_of, shorten


def arrange(messages: list[Message], needs: Needs, *, with_tools: bool, defensive: bool) -> list[Message]:
    """Order linked messages for the template.

    If `defensive`, a result stays a result only right after its call, and only once. Any other becomes user text.
    """
    order = _Order(messages, needs, with_tools, defensive)
    for message in messages:
        stop_if_abandoned()
        order.add(message)
    history = order.finish()
    if needs.system_needs_final_user and history[0].role == System.role and not isinstance(history[-1], User):
        return _system_in_last_question(history)
    return history


class _Order:
    def __init__(self, messages: list[Message], needs: Needs, with_tools: bool, defensive: bool) -> None:
        self._needs = needs
        self._with_tools = with_tools
        self._defensive = defensive
        self._has_user = any(isinstance(message, User) for message in messages)
        self._has_prefix = any(map(_ends_prefix, messages))
        self._is_past_prefix = False
        self._groups: list[list[Message]] = []
        """Each group is joined into one message."""
        self._shape = ""
        self._call_ids: set[str] = set()
        self._awaited_ids: set[str] = set()

    def add(self, message: Message) -> None:
        if isinstance(message, System):
            self._add_instructions(message)
        elif isinstance(message, ToolResult):
            self._add_result(message)
        else:
            self._add_turn(message)
            self._is_past_prefix |= _ends_prefix(message)

    def finish(self) -> list[Message]:
        if _only_instructions(self._shape) and not self._needs.takes(self._shape, self._with_tools):
            self._append(User())
        return [_joined(group) for group in self._groups]

    def _add_instructions(self, message: Message) -> None:
        known = not isinstance(message, Developer) or self._needs.knows_developer
        if known and self._takes_instructions(message.role[0]):
            self._append(message)
        elif self._shape.endswith(("s", "d")):
            self._groups[-1].append(message)
        elif self._takes_instructions("s"):
            self._append(_as(System, message))
        else:
            self._add_turn(_as(User, message))

    def _takes_instructions(self, letter: str) -> bool:
        if not self._has_prefix or _only_instructions(self._shape):
            return self._takes(letter)
        # A prefix's tokens cannot be changed later, so an assistant's turn must be able to follow this message
        # directly.
        if not self._takes(letter) or not self._takes(letter + "a"):
            return False
        return not self._is_past_prefix or self._needs.keeps_last(self._shape + letter, self._with_tools)

    def _add_result(self, message: ToolResult) -> None:
        if self._takes_result(message):
            self._append(message)
        else:
            self._add_turn(User(text=message.text, was_result=True))

    def _takes_result(self, message: ToolResult) -> bool:
        if self._defensive and message.call_id not in self._awaited_ids:
            return False
        last = self._groups[-1][-1] if self._groups else None
        if isinstance(last, User) and last.was_result:
            return False  # the previous result became user text, so this one must too
        letter = letter_of(message, self._call_ids)
        one_of_several = letter == "t" and self._shape.endswith("t")
        return one_of_several or self._takes(letter)

    def _add_turn(self, message: Message) -> None:
        by_assistant = isinstance(message, Assistant)
        stays_apart = by_assistant and bool(self._groups) and _ends_prefix(self._groups[-1][-1])
        letter = letter_of(message, self._call_ids)
        if self._takes(letter) and not (stays_apart and self._needs.joins_answers):
            self._append(message)
        elif letter != "c" and self._shape.endswith(letter) and not stays_apart:
            self._groups[-1].append(message)
        else:
            between = User() if by_assistant else Assistant()
            if self._takes(between.role[0] + letter):
                self._append(between)
            self._append(message)

    def _takes(self, letters: str) -> bool:
        shape = self._shape + letters
        # Some templates refuse a conversation without a user message, so add one if it will come. `finish` adds one to
        # a conversation that has only instructions.
        if "u" not in shape and (self._has_user or _only_instructions(shape)):
            shape += "u"
        return self._needs.takes(shape, self._with_tools)

    def _append(self, message: Message) -> None:
        self._groups.append([message])
        self._shape = shorten(self._shape + letter_of(message, self._call_ids))
        if isinstance(message, ToolResult):
            self._awaited_ids.discard(message.call_id)
        else:
            self._awaited_ids = {call.id for call in calls_of(message)}
            self._call_ids |= self._awaited_ids


def _only_instructions(shape: str) -> bool:
    return not shape.strip("sd")


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    joined = replace(group[0], text=join_texts(*(each.text for each in group)))
    thoughts = [each.reasoning for each in group if isinstance(each, Assistant)]
    return replace(joined, reasoning=join_texts(*thoughts)) if isinstance(joined, Assistant) else joined


def _as(kind: type[Message], message: Message) -> Message:
    return kind(text=message.text, name=message.name, extra=message.extra)


def _ends_prefix(message: Message) -> bool:
    return isinstance(message, Assistant) and message.ends_prefix


def _system_in_last_question(history: list[Message]) -> list[Message]:
    """Move the system text into the last question, where the template put it while that was the final message."""
    as_user, rest = _as(User, history[0]), history[1:]
    questions = [index for index, message in enumerate(rest) if isinstance(message, User)]
    if not questions:
        return [as_user, *rest]
    rest[questions[-1]] = _joined([as_user, rest[questions[-1]]])
    return rest
