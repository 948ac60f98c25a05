"""Whether an engine turns text into the same IDs as we do. With the wrong tokenizer, every reply is fluent nonsense."""

import asyncio
from pathlib import Path
from typing import Any

from ..core.conversation import Conversation
from ..core.messages import System, User
from ..encoding.tokenizer import load_tokenizer
from ..errors import ApiError, CommandError
from ..model.model import Model
from .base import Engine

# Tokenizers with one vocabulary still split differently at digits, runs of white space, contractions and accents.
_PLAIN_TEXT = "Steps:\n\n1. a\n\n2. b  1234567.89\n\tif  x<1:   return I'LL don't camelCase/path"
_AWKWARD_TEXT = _PLAIN_TEXT + "\r\nnaïve e\u0301 茶 한글 🍵 \n\n\n"
_CHAT = System(text="Be brief."), User(text=_AWKWARD_TEXT + "End.")


async def compare_tokenizers(model: Model, engine: Engine, their_source: str) -> list[str]:
    """Returns warnings. Raises `CommandError` if `--model` has another vocabulary than the engine."""
    added = b" ".join(model.vocabulary.pieces[token] for token in sorted(model.vocabulary.added)[:256])
    text = _AWKWARD_TEXT + added.decode()
    has_same_files = their_source == model.source
    theirs = await engine.tokenize({"prompt": text, "add_special_tokens": True})
    if theirs is None and not has_same_files:
        theirs = await asyncio.to_thread(_encode_with_folder, model, their_source, text)
    if theirs is None:
        unknown = f"the engine has {their_source}, and cannot show whether that tokenizes as {model.source} does."
        return [] if has_same_files else [unknown]
    ours = model.encoder.encode(text, add_special_tokens=True)
    if theirs == ours:
        return await _compare_chats(model, engine)
    difference = _difference(model, ours, theirs)
    # With the same vocabulary, only the splits or the BOS differ. Prompts are then not the usual ones, but make sense.
    our_bytes = _PLAIN_TEXT.encode() if has_same_files else model.vocabulary.join(model.encoder.encode(text)).lstrip()
    if our_bytes in model.vocabulary.join(theirs):
        return [f"the engine's own routes tokenize text differently than tokenkeep: {difference}."]
    raise CommandError(
        f"the tokenizer of {model.source} differs from the engine's, {their_source}: check --model ({difference})"
    )


def _encode_with_folder(model: Model, source: str, text: str) -> Any:
    if not Path(source).is_dir():
        return None
    return load_tokenizer(source, trust_remote_code=model.settings.trust_remote_code).encode(text)


async def _compare_chats(model: Model, engine: Engine) -> list[str]:
    if model.settings.chat_template:  # With --chat-template, the prompts are meant to differ.
        return []
    try:
        ours = model.prompts.build(Conversation(messages=_CHAT)).ids
    except ApiError:
        return []
    theirs = await engine.tokenize({"messages": [message.as_chat() for message in _CHAT]})
    if theirs is None or theirs == ours:
        return []
    difference = _difference(model, ours, theirs)
    return [f"the engine's own chat route builds another prompt: {difference}. --chat-template FILE replaces ours."]


def _difference(model: Model, ours: list[int], theirs: list[int]) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(ours), len(theirs)))

    def shown(ids: list[int]) -> list[str]:
        return [model.vocabulary.pieces[token].decode(errors="backslashreplace") for token in ids[at : at + 4]]

    return f"from token {at} of a sample, it has {shown(theirs)} for {shown(ours)}"
