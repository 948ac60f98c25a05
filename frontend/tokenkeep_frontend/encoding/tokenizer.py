"""Loading a tokenizer so that it encodes as the model's own files say, and as SGLang does.

Since version 5, `transformers` rebuilds parts of a tokenizer from the class that its config names, whatever the files
have. SGLang puts two of those parts back, and so do we.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from ..errors import CommandError, or_fail

# Before version 5, only these classes obeyed `add_bos_token`, and it was true unless the config said otherwise.
_CLASSES_WITH_BOS_SETTING = {
    *("LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "CodeLlamaTokenizerFast"),
    *("GemmaTokenizer", "GemmaTokenizerFast", "CohereTokenizerFast"),
}


class _Parts(msgspec.Struct):
    """The parts of `tokenizer.json` that are put back."""

    pre_tokenizer: Any = None
    decoder: Any = None


def load_tokenizer(source: str, revision: str | None = None, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, a Mistral folder would get a class that has no template or added tokens.
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code, mistral_format=False
        )
        _restore_pre_tokenizer(tokenizer, source, revision)
    except Exception as error:  # transformers and a model's own code raise all kinds
        problem = f"cannot load a tokenizer from {source!r}; --model takes a folder or a name: {error}"
        if "trust_remote_code" in str(error):
            problem = f"the tokenizer of {source} is Python code: pass --trust-remote-code to run it"
        raise CommandError(problem) from None
    _restore_bos(tokenizer, read_config(source, "tokenizer_config.json", revision))
    return tokenizer


def read_config(source: str, name: str, revision: str | None) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none of this name."""
    with or_fail(f"cannot read {name} of {source}", (OSError, ValueError)):
        path = _find(source, name, revision)
        return dict(json.loads(path.read_bytes())) if path else {}


def _restore_pre_tokenizer(tokenizer: Any, source: str, revision: str | None) -> None:
    from tokenizers import Tokenizer

    backend, path = getattr(tokenizer, "backend_tokenizer", None), _find(source, "tokenizer.json", revision)
    if backend is None or path is None:
        return
    # Without its vocabulary the file loads at once.
    parts = msgspec.json.decode(path.read_bytes(), type=_Parts)
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    own = Tokenizer.from_str(json.dumps(msgspec.structs.asdict(parts) | {"model": empty}))
    if own.pre_tokenizer and backend.pre_tokenizer and type(own.pre_tokenizer) is not type(backend.pre_tokenizer):
        backend.pre_tokenizer, backend.decoder = own.pre_tokenizer, own.decoder


def _restore_bos(tokenizer: Any, config: dict[str, Any]) -> None:
    if config.get("tokenizer_class") not in _CLASSES_WITH_BOS_SETTING or tokenizer.bos_token_id is None:
        return
    wanted = config.get("add_bos_token") is not False
    if wanted != (tokenizer.bos_token_id in tokenizer.encode("")):
        tokenizer.add_bos_token = wanted


def _find(source: str, name: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None
