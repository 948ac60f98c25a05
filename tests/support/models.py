"""Small models, built on the spot with the real `tokenizers` and `transformers`."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (Path(__file__).parent / "template.jinja").read_text()
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|box|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
VOCAB_SIZE = 640
CONTEXT = 4096
CORPUS = [
    "The capital of France is Paris. one two three four word END more Hello user assistant system tool\n\n",
    '{"name": "run", "arguments": {"cmd": "ls", "x": 1}} I need the time. It is noon. tea naïve',
] * 4
TOOLS = [
    {
        "type": "function",
        "function": {"name": "now", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}},
    },
    {
        "type": "function",
        "function": {
            "name": "run",
            "parameters": {
                "type": "object",
                "properties": {"cmd": {"type": "string", "enum": ["ls", "pwd"]}, "dry": {"type": "boolean"}},
                "required": ["cmd"],
                "additionalProperties": False,
            },
        },
    },
]


def byte_level(folder, *, special=SPECIAL, markers=MARKERS, template=TEMPLATE, corpus=CORPUS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    return _save(folder, tokenizer, special, markers, template)


def sentencepiece(folder):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "t", "e", "a", "te", "tea", "▁tea"]
    merges = [("t", "e"), ("te", "a"), ("▁", "tea")]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _save(folder, tokenizer, SPECIAL, MARKERS, TEMPLATE)


def wordpiece(folder):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "tea": 1, "##s": 2}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return _save(folder, tokenizer, SPECIAL, [], TEMPLATE)


def tiktoken_class(folder):
    """As Kimi ships its own: no tokenizer.json, but a Python class over tiktoken."""
    folder.mkdir(parents=True, exist_ok=True)
    ranks = [bytes([byte]) for byte in range(256)] + [b"te", b"tea", b" tea", "🍵".encode()[:2]]
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(p).decode()} {n}\n" for n, p in enumerate(ranks))
    )
    (folder / "tokenization_tiktoken.py").write_text((Path(__file__).parent / "tokenization_tiktoken.py").read_text())
    added = {len(ranks) + n: {"content": text, "special": text in SPECIAL} for n, text in enumerate(SPECIAL + MARKERS)}
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_tiktoken.TiktokenTokenizer", None]},
        "tokenizer_class": "TiktokenTokenizer",
        "added_tokens_decoder": added,
        "eos_token": SPECIAL[0],
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_vocabulary(folder, tokenizer):
    """Our template and markers, over another model's tokenizer."""
    _save(folder, tokenizer, SPECIAL, MARKERS, TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2**18}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_weights(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    generation = (folder / "generation_config.json").read_text()
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    return folder


def with_experts(folder):
    """Makes it a Qwen3-MoE, in which a token takes 2 of 8 experts in each of 2 layers."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 1, "head_dim": 64}))
    return folder


def _save(folder, tokenizer, special, markers, template):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": special[0],
            "chat_template": template,
        },
        "generation_config": {"do_sample": True, "temperature": 0.7, "top_k": 50},
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": CONTEXT,
            "eos_token_id": tokenizer.token_to_id(special[0]),
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "initializer_range": 0.1,
        },
    }
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder
