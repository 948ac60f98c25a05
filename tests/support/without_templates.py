"""Small models whose prompts are made by Python."""

import base64
import json
import shutil
from pathlib import Path

from support import models
from support.frontend import load

END = "<｜end▁of▁sentence｜>"
DEEPSEEK_MARKERS = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜", "<｜System｜>"]
DEEPSEEK_CONFIGS = {
    "V3.2": {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"},
    "V4": {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"},
    "V4.1": {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v41"},
}


def deepseek(folder, version, *, markers=DEEPSEEK_MARKERS, template=None):
    models.byte_level(folder, special=[END, "<｜begin▁of▁sentence｜>"], markers=markers, template=template)
    config = {"vocab_size": models.VOCAB_SIZE, "max_position_embeddings": 16384, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config | DEEPSEEK_CONFIGS[version]))
    return folder


def kimi_k3(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    # With the last, a name that begins with a dash encodes otherwise in the whole text than alone.
    ranks = [bytes([byte]) for byte in range(256)] + [b"te", b"tea", b" tea", b'="', b'="-']
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(ranks))
    (folder / "tiktoken.model").write_text("".join(lines))
    for name in "tokenization_tiktoken.py", "tokenization_segments.py":
        shutil.copy(Path(__file__).parent / name, folder)
    markers = ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
    settings |= {
        "auto_map": {"AutoTokenizer": ["tokenization_segments.SegmentsTokenizer", None]},
        "tokenizer_class": "SegmentsTokenizer",
        "added_tokens_decoder": {len(ranks) + n: {"content": text, "special": True} for n, text in enumerate(markers)},
        "eos_token": markers[0],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chat_model(folder, **settings):
    """Kimi K3's reasoning is named, so that these tests do not depend on how it is detected."""
    is_kimi = (folder / "tokenization_segments.py").exists()
    kimi = {"trust_remote_code": True, "reasoning_parser": "kimi_k3"} if is_kimi else {}
    return load(folder, **kimi | settings)


def prompt_ids(model, messages, **fields):
    return model.prompt(messages=messages, **fields)
