"""A small model for any real template."""

import json
import re

from support import models
from tokenkeep.declarations import markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS

# The tokens on which these models stop, besides the `eos_token` that some templates print.
ENDS = [
    *("<|im_end|>", "<｜end▁of▁sentence｜>", "<|eot_id|>", "<|eot|>", "<|eom|>", "[e~[", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<|end_of_text|>", "<|end_of_msg|>"),
    *("<seed:eos>", "<|user|>", "<|observation|>", "<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>"),
    *("<|assistant_end|>", "<|tools_suffix|>", "<|calls|>"),
]
MARKERS = {marker.decode() for marker in markers_of(*TOOL_FORMATS.values(), *REASONING_FORMATS.values())}


def with_template(folder, template, more=()):
    """Its markers are tokens, and so are the texts in `more`."""
    ends = ["</s>", *(end for end in ENDS if end in template.replace("{}", ":opensource"))]
    markers = sorted(each for each in MARKERS if re.fullmatch(r"<.+>|\[.+\]", each) and each in template)
    roles = sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>", template)).union(more) - {*markers, *ends, "<s>"})
    models.byte_level(folder, special=[*ends, "<s>", *roles], markers=markers, template=template)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": "<s>"}))
    ids = {each["content"]: each["id"] for each in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[end] for end in ends]}))
    return folder
