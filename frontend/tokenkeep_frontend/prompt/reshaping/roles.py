"""Messages in an order of roles that the template takes.

Each is added as it is if the template shows a sample of the resulting shape. That depends only on what came before,
so a conversation that grows keeps its beginning.
"""

from ...core.cancellation import stop_if_abandoned
from ...core.messages import Message, join_texts
from .needs import Needs
from .sealing import is_sealed
from .shapes import letter_of, shorten


def arrange(messages: list[Message], needs: Needs, *, with_tools: bool, wary: bool) -> list[Message]:
    """For messages from `link`. If `wary`, a result is kept as one only right after its call, and only once."""
    order = _Order(messages, needs, with_tools, wary)
    for message in messages:
        stop_if_abandoned()
        order.add(message)
    history = order.finish()
    if needs.system_needs_final_user and history[0]["role"] == "system" and history[-1]["role"] != "user":
        return _system_in_last_question(history)
    return history


class _Order:
    def __init__(self, messages: list[Message], needs: Needs, with_tools: bool, wary: bool) -> None:
        self._needs = needs
        self._with_tools = with_tools
        self._wary = wary
        self._has_user = any(message["role"] == "user" for message in messages)
        self._has_seal = any(map(is_sealed, messages))
        self._past_seal = False
        self._groups: list[list[Message]] = []
        """Each becomes one message."""
        self._shape = ""
        self._call_ids: set[str] = set()
        self._awaited_ids: set[str] = set()

    def add(self, message: Message) -> None:
        if message["role"] in ("system", "developer"):
            self._add_instructions(message)
        elif message["role"] == "tool":
            self._add_result(message)
        else:
            self._add_turn(message)
            self._past_seal |= is_sealed(message)

    def finish(self) -> list[Message]:
        if _only_instructions(self._shape) and not self._needs.takes(self._shape, self._with_tools):
            self._append({"role": "user", "content": ""})
        return [_joined(group) for group in self._groups]

    def _add_instructions(self, message: Message) -> None:
        known = message["role"] == "system" or self._needs.knows_developer
        if known and self._takes_instructions(message["role"][0]):
            self._append(message)
        elif self._shape.endswith(("s", "d")):
            self._groups[-1].append(message)
        elif self._takes_instructions("s"):
            self._append(message | {"role": "system"})
        else:
            self._add_turn(message | {"role": "user"})

    def _takes_instructions(self, letter: str) -> bool:
        if not self._has_seal or _only_instructions(self._shape):
            return self._takes(letter)
        # Given tokens cannot be changed later, so nothing may have to come between this and the assistant's turn.
        if not self._takes(letter) or not self._takes(letter + "a"):
            return False
        return not self._past_seal or self._needs.keeps_last(self._shape + letter, self._with_tools)

    def _add_result(self, message: Message) -> None:
        if self._takes_result(message):
            self._append(message)
        else:
            self._add_turn({"role": "user", "content": message["content"], "tool_call_id": message["tool_call_id"]})

    def _takes_result(self, message: Message) -> bool:
        if self._wary and message["tool_call_id"] not in self._awaited_ids:
            return False
        if self._shape.endswith("u") and "tool_call_id" in self._groups[-1][-1]:
            return False  # the one before it became the user's text
        letter = letter_of(message, self._call_ids)
        one_of_several = letter == "t" and self._shape.endswith("t")
        return one_of_several or self._takes(letter)

    def _add_turn(self, message: Message) -> None:
        by_assistant = message["role"] == "assistant"
        stays_apart = by_assistant and bool(self._groups) and is_sealed(self._groups[-1][-1])
        letter = letter_of(message, self._call_ids)
        if self._takes(letter) and not (stays_apart and self._needs.joins_answers):
            self._append(message)
        elif letter != "c" and self._shape.endswith(letter) and not stays_apart:
            self._groups[-1].append(message)
        else:
            other_role = "user" if by_assistant else "assistant"
            if self._takes(other_role[0] + letter):
                self._append({"role": other_role, "content": ""})
            self._append(message)

    def _takes(self, letters: str) -> bool:
        shape = self._shape + letters
        # Some refuse a conversation that has no question yet. To mere instructions, `finish` adds one.
        if "u" not in shape and (self._has_user or _only_instructions(shape)):
            shape += "u"
        return self._needs.takes(shape, self._with_tools)

    def _append(self, message: Message) -> None:
        self._groups.append([message])
        self._shape = shorten(self._shape + letter_of(message, self._call_ids))
        if message["role"] == "tool":
            self._awaited_ids.discard(message["tool_call_id"])
        else:
            self._awaited_ids = {call["id"] for call in message.get("tool_calls", ())}
            self._call_ids |= self._awaited_ids


def _only_instructions(shape: str) -> bool:
    return not shape.strip("sd")


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    texts = {key: join_texts(*(each.get(key, "") for each in group)) for key in ("content", "reasoning_content")}
    return group[0] | texts


def _system_in_last_question(history: list[Message]) -> list[Message]:
    """There it stood while that question was the final message."""
    as_user, rest = history[0] | {"role": "user"}, history[1:]
    questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not questions:
        return [as_user, *rest]
    rest[questions[-1]] = _joined([as_user, rest[questions[-1]]])
    return rest
