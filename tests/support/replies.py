"""Replies as another server sends them, and what `inspect` makes of them, in process."""

import json
import re

from tokenkeep_frontend.files import Saved
from tokenkeep_frontend.inspection.replies import read_reply
from tokenkeep_frontend.inspection.report import report_on

EOS = "<|im_end|>"


def entry(text, token_id=None):
    return {"token": text, "token_id": token_id, "logprob": -0.5, "bytes": list(text.encode())}


def chat(output, content=None, reasoning=None, calls=(), *, end=EOS, **choice):
    """`output` is split into tags, words and characters, unless it is a list."""
    pieces = re.findall(r"<[^<>\s]+>| ?\w+|.", output, re.DOTALL) if isinstance(output, str) else output
    entries = [entry(piece) for piece in [*pieces, *filter(None, [end])]]
    tool_calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    fields = {
        "message": {"content": content, "reasoning_content": reasoning, "tool_calls": tool_calls},
        "logprobs": {"content": entries},
        "finish_reason": "tool_calls" if calls else "stop",
    }
    return {"choices": [fields | choice], "usage": {"completion_tokens": len(entries)}}


def report(*documents):
    return report_on(read_reply(Saved(list(documents), streamed=len(documents) > 1), "reply"), "reply")


def codes(*documents):
    return [finding.code for finding in report(*documents).findings]
