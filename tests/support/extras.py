"""Reads a reply's experts, masks and scores as a trainer would, streamed or not."""

import base64

import numpy as np

from .processes import events_of

ALL_EXTRAS = {"return_routed_experts": True, "return_sampling_mask": True, "token_ids_logprob": [9, 7]}


def decode_experts(text, shape):
    return np.frombuffer(base64.b64decode(text), "<i4").reshape(shape).tolist()


def extras_of(response, index=0):
    """For one choice: its `ids`, `experts`, `warnings` and `prompt_logprobs`, and the lists of its `meta_info`."""
    assert response.status_code == 200, response.text
    is_streamed = response.headers["content-type"].startswith("text/event-stream")
    found, ours, experts = {"ids": []}, {}, None
    for event in events_of(response.text) if is_streamed else [response.json()]:
        assert not event.get("error"), event
        top = event.get("response") or event
        for part in [top, *(each for each in top.get("choices", []) if each["index"] == index)]:
            meta = part.get("meta_info", {})
            for key, values in meta.items():
                if isinstance(values, list):
                    found.setdefault(key, []).extend(values)
            found["ids"] += part.get("token_ids", [])
            found |= {key: part[key] for key in ("prompt_logprobs", "prompt_token_ids") if key in part}
            ours |= part.get("tokenkeep", {})
            experts = meta.get("routed_experts") or experts or part.get("sglext", {}).get("routed_experts")
    if "routed_experts_shape" in ours:
        found["experts"] = decode_experts(experts or "", ours["routed_experts_shape"])
    return found | {"warnings": [each["code"] for each in ours.get("warnings", [])]}
