"""Templates whose turns are a series of messages, in formats that no declaration has."""

import json
import re

from support import models
from support.made_up import ARGUMENTS, ENVELOPE, tagged

NEXT = "<|stop|><|msg|>assistant"

# For each: what stands before the calls, one call, what stands between two, and what follows them.
CALLS = {
    "IDs, in a section that the EOS closes": (
        "<|acts|>",
        "<|act|>{{ each.id }}<|name|>{{ call.name }}<|args|>" + ARGUMENTS + "<|done|>",
        "",
        "<|go|>",
    ),
    "a section": ("<|acts|>\n", f"<|act|>{ENVELOPE}<|done|>", "\n", "\n<|acted|><|go|>"),
    "no section": ("", "<|act|>{{ call.name }}<|args|>" + ARGUMENTS, "", "<|go|>"),
    "a list": ("<|acts|>[", ENVELOPE, ", ", "]<|go|>"),
    "a message each": ("", f"<|act|>{ENVELOPE}", NEXT, "<|go|>"),
    "the name first": ("", "{{ call.name }}<|act|>" + ENVELOPE, NEXT, "<|go|>"),
    "a recipient": ("", " for=tools.{{ call.name }}<|say|>" + ARGUMENTS, NEXT, "<|go|>"),
    "tags": ("<|acts|>", tagged('<act name="NAME">', '<arg name="KEY">VALUE</arg>', "</act>"), "", "<|go|>"),
}
# The headers of reasoning and of an answer.
HEADERS = {
    "tokens": ("<|muse|>", "<|say|>"),
    "words": ("<|kind|>muse<|say|>", "<|kind|>reply<|say|>"),
    "lines": (" muse\n", " reply\n"),
}


def template(calls, headers=HEADERS["tokens"], gap="", prompted=""):
    before, call, between, after = calls
    source = (
        "{% if tools %}<|msg|>system<|say|>{{ tools | tojson }}<|stop|>{% endif %}{% for message in messages %}"
        "{% if message.role != 'assistant' %}<|msg|>{{ message.role }}<|say|>{{ message.content }}<|stop|>{% else %}"
        f"{{% if message.reasoning %}}<|msg|>assistant{headers[0]}{{{{ message.reasoning }}}}<|stop|>{{% endif %}}"
        f"{{% if message.content or not message.tool_calls %}}<|msg|>assistant{headers[1]}{{{{ message.content }}}}"
        "{% if message.tool_calls %}<|stop|>{% else %}<|over|>{% endif %}{% endif %}"
        f"{{% if message.tool_calls %}}<|msg|>assistant{before}"
        "{% for each in message.tool_calls %}{% set call = each.function %}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{after}{{% endif %}}"
        f"{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}<|msg|>assistant{prompted}{{% endif %}}"
    )
    return source.replace("<|stop|>", f"<|stop|>{gap}").replace("\n", "{{ '\\n' }}")


def build(folder, *parts, **named):
    source = template(*parts, **named)
    special = sorted({"<|over|>", "<|go|>", *re.findall(r"<\|\w+\|>", source)})
    models.byte_level(folder, special=[*models.SPECIAL, *special], markers=[], template=source)
    ids = {each["content"]: each["id"] for each in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids["<|over|>"], ids["<|go|>"]]}))
    return folder
