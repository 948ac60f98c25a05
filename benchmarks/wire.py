"""The parts of a chat reply that both the benchmarks and the soak read."""

import msgspec
from msgspec import Struct


class Entry(Struct):
    logprob: float
    top_logprobs: list[msgspec.Raw] = []


class Logprobs(Struct):
    content: list[Entry] | None = None


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
