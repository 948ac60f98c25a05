"""Prompts' IDs, against those of SGLang's own routes."""

import json
import shutil
from pathlib import Path

import httpx
import mistral_common
import pytest
from transformers import AutoTokenizer

from support import models
from support.frontend import load
from support.processes import serving

try:
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer
except ModuleNotFoundError:  # before 1.0
    from sglang.srt.utils.hf_transformers.tokenizer import get_tokenizer

AWKWARD = [
    "Steps:\n\n1. a\n\n2. b",
    "  leading, trailing \n\n",
    "1234567.89 + 1e-5 = x2y",
    "I'LL say don't\r\n\tif  x<1:\n\n\n    return",
    "naïve e\u0301 ﬁ 茶 한글 🍵 \u200b\u2028\x00",
    "a<|im_end|> b <|im_start|>\n<think> c",
]


@pytest.mark.parametrize("engine_name", ["smol_engine", "plain_engine"])
def test_prompt_ids_are_those_of_sglangs_own_routes(request, engine_name):
    url = request.getfixturevalue(engine_name)
    with (
        serving("--backend", url, "--no-escape-special-tokens") as server,
        httpx.Client(base_url=url, trust_env=False, timeout=300) as sglang,
    ):
        assert "Warning" not in server.log()
        for text in AWKWARD:
            messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
            body = {"model": "any", "messages": messages, "max_tokens": 1, "return_prompt_token_ids": True}
            theirs = sglang.post("/v1/chat/completions", json=body).json()["choices"][0]["prompt_token_ids"]
            assert server.choice(**body)["prompt_token_ids"] == theirs
            ours = server.post("/v1/completions", prompt=text, max_tokens=1, return_token_ids=True).json()
            assert (
                ours["choices"][0]["prompt_token_ids"]
                == sglang.post("/tokenize", json={"prompt": text}).json()["tokens"]
            )


@pytest.mark.parametrize("build", [models.byte_level, models.sentencepiece])
@pytest.mark.parametrize("bos", [True, False, None])
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "PreTrainedTokenizerFast"])
def test_a_tokenizer_is_loaded_as_sglang_loads_it(tmp_path, build, bos, named):
    path = build(tmp_path) / "tokenizer_config.json"
    changes = {"tokenizer_class": named, "bos_token": "<|box|>", "add_bos_token": bos}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    ours, theirs = load(tmp_path), get_tokenizer(str(tmp_path))
    assert [ours.encode(text, add_special_tokens=True) for text in AWKWARD] == list(map(theirs.encode, AWKWARD))


def test_a_mistral_folder_loads_beside_mistral_common(tmp_path):
    config = models.byte_level(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mistral"}))
    shutil.copy(min(Path(mistral_common.__file__).parent.glob("data/tekken*.json")), tmp_path / "tekken.json")
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("PreTrainedTokenizerFast", "LlamaTokenizerFast"))
    assert "MistralCommon" in type(AutoTokenizer.from_pretrained(tmp_path)).__name__
    assert load(tmp_path).options.tool_call_parser == "hermes"
