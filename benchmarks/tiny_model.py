"""Makes a model that two cores can run for many streams, in SGLang's environment: `... QWEN3_FOLDER NEW_FOLDER`.

It has random weights, and Qwen3's template, markers and commonest tokens, so what it writes is mostly words.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

_TOKENS = 4096
_BYTES = 256


def make(source: Path, folder: Path) -> None:
    described = json.loads((source / "tokenizer.json").read_bytes())
    pairs = described["model"]
    pairs["vocab"] = {piece: token for piece, token in pairs["vocab"].items() if token < _TOKENS}
    del pairs["merges"][_TOKENS - _BYTES :]  # each merge makes the next token
    for token, added in enumerate(described["added_tokens"], _TOKENS):
        added["id"] = token
    (folder / "tokenizer.json").write_text(json.dumps(described), encoding="utf-8")
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    settings.pop("added_tokens_decoder", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    for template in source.glob("*.jinja"):
        shutil.copy(template, folder)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]), Path(sys.argv[2]))
