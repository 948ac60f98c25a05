"""The cache changes no prompt, under any real template."""

import json
import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support import frontend
from support.growing import check_agents, renderings_of_late_turns
from support.templates import with_template

PATHS = {path.stem: path for path in sorted(Path(__file__).resolve().parents[3].glob("shared/models/*/*.jinja"))}
IMAGE_PADS = {"Qwen3.5-think": "<|image_pad|>", "Qwen3.6": "<|image_pad|>", "Kimi-K2.5": "<|media_pad|>"}
# The first numbers its calls. The others put their tools before the last user's turn, which text beside a call adds.
RENDERED_WHOLE = {"Cohere2MoE", "Mistral-Nemo-2407", "Mistral-Small-3.2"}
SEEDS = range(int(os.environ.get("CACHE_SEEDS", "1")))  # set it to 20 or so after a change to the cache


@pytest.mark.parametrize("name", PATHS)
def test_prompts_are_those_without_the_cache_and_late_turns_render_little(shared, tmp_path, name):
    folder = with_template(tmp_path, PATHS[name].read_text())
    if name in IMAGE_PADS:
        config = json.loads((folder / "config.json").read_text())
        config["image_token_id"] = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(IMAGE_PADS[name])
        (folder / "config.json").write_text(json.dumps(config))
    cached = frontend.load(folder, max_model_len=10**6, cache_mb=1)
    plain = frontend.load(folder, max_model_len=10**6, cache_mb=0, fast_encoder=False)
    for seed in SEEDS:
        assert check_agents(cached, plain, f"{name} {seed}", turns=7, images=name in IMAGE_PADS) > 0.5
    assert (max(renderings_of_late_turns(cached)) < 25) == (name not in RENDERED_WHOLE)
