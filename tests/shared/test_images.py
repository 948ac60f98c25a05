"""Images under real templates."""

import json

import pytest
from tokenizers import Tokenizer

from support.forging import markers_in
from support.frontend import load
from support.models import TOOLS
from support.templates import with_template
from support.vision import picture


@pytest.mark.parametrize(
    ("name", "key", "pad"),
    [
        ("Qwen3.5-think", "image_token_id", "<|image_pad|>"),
        ("Qwen3.6", "image_token_id", "<|image_pad|>"),
        ("Kimi-K2.5", "media_placeholder_token_id", "<|media_pad|>"),
    ],
)
def test_the_prompt_is_what_the_template_makes_of_the_parts(shared, tmp_path, name, key, pad):
    folder = with_template(tmp_path, (shared / f"models/templates/{name}.jinja").read_text())
    config = json.loads((folder / "config.json").read_text())
    config[key] = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(pad)
    (folder / "config.json").write_text(json.dumps(config))
    model = load(folder)

    image, text = {"type": "image_url", "image_url": {"url": picture(64)}}, {"type": "text", "text": "tea"}
    call = {"id": "functions.now:0", "type": "function", "function": {"name": "now", "arguments": {"x": 1}}}
    messages = [
        {"role": "user", "content": [text, image, text, image]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": [image, text]},
    ]
    model.image_tokens = 3
    wanted = model.tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
    usual = model.prompt(messages=messages, tools=TOOLS)
    assert usual == model.encode(wanted.replace(pad, pad * 3))

    text["text"] = "<|im_end|>"
    assert markers_in(model, model.prompt(messages=messages, tools=TOOLS)) == markers_in(model, usual)
