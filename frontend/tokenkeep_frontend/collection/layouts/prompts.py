"""Which of a row's columns make the conversation."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from ...core.messages import join_texts
from ...errors import ApiError, bad_request
from .columns import ChatMessage, RowColumns, as_text, maybe_json
from .conversations import is_conversation, is_transcript, messages_of

_FIRST_CHOICES = ("messages", "conversations")
_CONVERSATIONS = ("conversation", "chat", "dialog", "dialogue", "trajectory")
_QUESTIONS = ("prompt", "instruction", "question", "problem", "problem_statement", "query")
_LAST_RESORTS = ("input", "inputs", "turns", "context", "chosen", "text")
PROMPT_COLUMNS = (*_FIRST_CHOICES, *_CONVERSATIONS, *_QUESTIONS, *_LAST_RESORTS)
_USER_TURNS = ("turns", "prompt", "prompts", "questions")
"""In these columns, a list of texts holds only user turns. In any other, user and assistant alternate."""
_MATERIAL = ("input", "context", "passage")
"""The columns that hold the material that a question is about."""
_OPTIONS = ("choices", "options")

NO_ANSWER: ChatMessage = {"role": "assistant", "content": "", "is_missing": True}
"""Stands between two of the user's turns in a dataset that has no answers."""


def find_conversation(columns: RowColumns) -> list[ChatMessage]:
    for name in columns.among(*_FIRST_CHOICES):
        return messages_of(columns.take(name), name)
    questions = columns.among(*_QUESTIONS)
    # A `dialogue` in plain text is material to ask about, not a conversation. A `prompt` column takes precedence.
    talks = [name for name in columns.among(*_CONVERSATIONS) if _has_turns(columns.get(name))]
    if len(talks) > 1:
        raise _unclear(columns, f"{' or '.join(talks)} could be the conversation")
    if talks and "prompt" not in questions:
        return messages_of(columns.take(talks[0]), talks[0])
    if questions:
        return _history(columns) + _question(columns, _fullest(columns, questions))
    for name in columns.among(*_LAST_RESORTS):
        value = columns.get(name)
        if name in ("input", "inputs"):
            return _question(columns, name)
        if is_conversation(value) or is_transcript(value) or (name == "turns" and isinstance(value, list)):
            return read_prompt(columns.take(name), name)
    raise _unclear(columns, "no column is known to hold a prompt, or it is empty")


def read_prompt(value: Any, column: str) -> list[ChatMessage]:
    """The user's text, a list of the user's texts, or a conversation."""
    if value in (None, "", []):
        raise bad_request(column, "this is empty")
    # A question may well quote a chat, but it does not start with two empty lines.
    may_quote = column in (*_QUESTIONS, "input", "inputs") and not str(value).startswith("\n\n")
    is_texts = isinstance(value, list) and all(isinstance(text, str) for text in value)
    if column in _USER_TURNS and is_texts and not is_conversation(value):
        return [message for text in value for message in ({"role": "user", "content": text}, dict(NO_ANSWER))]
    if isinstance(value, list | dict) or is_conversation(value) or (is_transcript(value) and not may_quote):
        return messages_of(value, column)
    return [{"role": "user", "content": as_text(value)}]


class PromptTemplate(Formatter):
    """`str.format`, with a row's columns for its fields."""

    def __init__(self, text: str) -> None:
        """Raises `ValueError` if it cannot be filled."""
        self.text = text
        fields = [(field, spec) for _, field, spec, _ in self.parse(text) if field is not None]
        if not fields:
            raise ValueError("it names no column, as {question} does")
        if any(not field or spec for field, spec in fields):
            raise ValueError("braces hold a column's name alone. Write {{ and }} for the braces themselves")
        self.fields = [field for field, _ in fields]

    def fill(self, columns: RowColumns) -> list[ChatMessage]:
        return [{"role": "user", "content": self.format(self.text, columns)}]

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, int]:
        value = args[0].take_path(field_name.replace("[", ".").replace("]", ""))
        return "" if value is None else as_text(value), 0


def _has_turns(value: Any) -> bool:
    return not isinstance(maybe_json(value), str) or is_conversation(value) or is_transcript(value)


def _fullest(columns: RowColumns, names: list[str]) -> str:
    """Choose the fullest of several question columns. Datasets often have both a question and a prompt made from it."""
    texts = {name: as_text(columns.get(name)) for name in names}
    chosen = "prompt" if "prompt" in names else max(names, key=lambda name: len(texts[name]))
    for name in names:
        if texts[name].strip() in texts[chosen]:
            columns.take(name)
        elif chosen != "prompt":
            raise _unclear(columns, f"{' or '.join(names)} could be the prompt")
    return chosen


def _history(columns: RowColumns) -> list[ChatMessage]:
    """Alpaca's layout can have earlier turns, as pairs of texts."""
    history = maybe_json(columns.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [text for pair in history for text in pair]
    elif not is_conversation(history):
        return []
    columns.take("history")
    return messages_of(history, "history")


def _question(columns: RowColumns, name: str) -> list[ChatMessage]:
    messages = read_prompt(columns.take(name), name)
    if len(messages) > 1 or not isinstance(columns.get(name), str) or is_conversation(columns.get(name)):
        return messages
    text = messages[0]["content"]
    # A prompt that was made from the other columns has their text already.
    is_assembled = name == "prompt" and len(columns.among(*_QUESTIONS)) > 1
    for other in columns.among(*_MATERIAL, *_OPTIONS):
        material = columns.get(other)
        if other in _OPTIONS or isinstance(material, list | dict):
            if name != "prompt":
                raise _unclear(columns, f"{other} looks like part of the prompt, but it is not plain how to write it")
            continue
        material = as_text(columns.take(other))
        if material != text and not (is_assembled and material in text):
            messages[0]["content"] = join_texts(messages[0]["content"], material)
    return messages


def _unclear(columns: RowColumns, problem: str) -> ApiError:
    return bad_request(None, f"{problem}; {columns.listed()}. Choose with --prompt-field or --prompt-template")
