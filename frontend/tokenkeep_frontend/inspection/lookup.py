"""Text for tokens that came as IDs alone."""

from collections.abc import Mapping

from tokenkeep import Vocabulary

from ..errors import CommandError
from ..model.imports import prepare_imports
from ..model.tokenizer import load_tokenizer
from ..settings import ModelSettings
from .received import Received, ReceivedChoice


def look_up(received: Received, pieces: Mapping[int, bytes]) -> None:
    def text(ids: list[int]) -> str:
        return b"".join(pieces[token] for token in ids).decode(errors="backslashreplace")

    for choice in received.choices.values():
        choice.prompt_text = text(choice.prompt_ids)
        choice.looked_up = [pieces[token] for token in choice.ids]
        for entry in choice.entries:
            for each in entry, *entry.alternatives:
                if each.token_id is not None and not each.has_bytes:
                    each.raw = pieces[each.token_id]


def look_up_in_model(received: Received, model: str, *, trust_remote_code: bool) -> None:
    prepare_imports(ModelSettings(trust_remote_code=trust_remote_code), None)
    try:
        pieces = Vocabulary.from_tokenizer(load_tokenizer(model, trust_remote_code=trust_remote_code)).pieces
    except ValueError as error:
        raise CommandError(str(error)) from None
    if not all(_fits(choice, pieces) for choice in received.choices.values()):
        raise CommandError(f"these tokens are not those of {model}: its tokenizer gives them other bytes")
    look_up(received, pieces)


def _fits(choice: ReceivedChoice, pieces: Mapping[int, bytes]) -> bool:
    """Only tokenkeep's spans are held against a tokenizer. Another server's bytes may be the very fault."""
    spans = choice.ours.spans
    if not spans or spans[-1].tokens[1] != len(choice.ids):
        return True
    return spans[-1].bytes[1] == sum(len(pieces[token]) for token in choice.ids)
