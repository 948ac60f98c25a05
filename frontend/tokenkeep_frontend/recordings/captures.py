"""A bare capture of SGLang's `/generate`, as if it had been recorded."""

from dataclasses import replace
from typing import Any

import msgspec

from tokenkeep import CallPart, Step
from tokenkeep.recording import VERSION, EndLine, Recording, RequestLine
from tokenkeep.steps import merge

from ..api.chat import CHAT
from ..api.dialect import Request
from ..engines.base import Job, Prompt
from ..engines.sglang.events import EventReader
from ..errors import ApiError, CommandError, engine_fault
from ..files import Saved
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..model.model import Model
from ..prompt.samples import SAMPLE_NAME, SAMPLE_QUESTION
from .recorder import end_line


def read_capture(saved: Saved, model: Model, given: dict[str, Any], *, stream: bool) -> tuple[Request, Plan, Recording]:
    """`given` may be the body that went to `/generate`, or a chat request, or empty."""
    if not all("meta_info" in event or "error" in event for event in saved.documents):
        raise CommandError("this is not a reply of /generate: for a chat reply, use `tokenkeep inspect`")
    body = _showing_all(saved) | _chat_fields(model, given)
    body |= {"n": 1, "stream": stream, "stream_options": {"include_usage": True}}
    has_prompt = "input_ids" in body or "messages" in body
    if not has_prompt:  # the output is read as following the template's usual ending
        body |= {"messages": [SAMPLE_QUESTION.as_chat()]} if model.template.source else {"input_ids": [0]}
    request = CHAT.read(body)
    plan = make_plan(model, request.ask)
    if not has_prompt:
        if plan.ask.fetch.prompt_scores or plan.ask.fetch.experts_start is not None:
            raise CommandError("routed experts and the prompt's scores need the prompt: put it in --request")
        plan = replace(plan, prompts=[Prompt([])], assumed_prompt=plan.prompts[0].ids)

    steps, end = _steps(saved, plan.job(0))
    if "tools" not in given and plan.options.tool_call_parser and steps:
        plan = _offering(plan, _tools_called(plan, steps))
    head = RequestLine(VERSION, CHAT.route, plan.id, plan.created, plan.model, body)
    recording = Recording(head, [plan.prompts[0].ids], 1, plan.options, plan.vocabulary, [(0, s) for s in steps], end)
    return request, plan, recording


def _showing_all(saved: Saved) -> dict[str, Any]:
    """The chat request's fields that make a reply show everything in the capture."""
    infos = [event["meta_info"] for event in saved.documents if isinstance(event.get("meta_info"), dict)]
    scored = any(info.get("output_token_logprobs") for info in infos)
    ranked = next((len(rows[0] or ()) for info in infos if (rows := info.get("output_top_logprobs"))), 0)
    fields: dict[str, Any] = {"logprobs": scored or bool(ranked), "top_logprobs": ranked, "return_token_ids": True}
    match _first_of(infos, "output_token_sampling_logprobs"):
        case list():
            fields |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
        case float() | int():
            fields["return_sampling_mask"] = True
    if isinstance(row := _first_of(infos, "output_token_ids_logprobs"), list):
        fields["token_ids_logprob"] = [each[1] for each in row if isinstance(each, list) and len(each) > 1]
    return fields


def _first_of(infos: list[dict[str, Any]], name: str) -> Any:
    return next((values[0] for info in infos if isinstance(values := info.get(name), list) and values), None)


def _chat_fields(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    if "sampling_params" not in given and "text" not in given:
        return given
    prompt = given.get("input_ids") or model.encoder.encode(given.get("text", ""), add_special_tokens=True)
    fields = {"input_ids": prompt, "stop_token_ids": (given.get("sampling_params") or {}).get("stop_token_ids")}
    if given.get("image_data"):  # the engine's prompt is longer than this one, so no position would be right
        return fields
    names = ["return_routed_experts", "routed_experts_start_len"]
    if given.get("return_logprob") and not given.get("return_flat_raw_top_logprobs"):  # We cannot read the flat format.
        names += ["logprob_start_len", "token_ids_logprob"]
    return fields | {name: given[name] for name in names if name in given}


def _steps(saved: Saved, job: Job) -> tuple[list[Step], EndLine]:
    reader, steps = EventReader(job), []
    try:
        for event in saved.documents:
            steps.append(reader.read(msgspec.json.encode(event)))
            if reader.finished:
                return steps, end_line(None)
        raise engine_fault("broke off before the end of the output")
    except ApiError as error:
        return steps, end_line(error)


def _tools_called(plan: Plan, steps: list[Step]) -> list[str]:
    """The names of the tools that the model called. A capture does not say which were offered, so these stand in."""
    events = _offering(plan, [SAMPLE_NAME]).keeper(0).feed(merge(steps)).events
    return [event.name for event in events if isinstance(event, CallPart) and event.name] or [SAMPLE_NAME]


def _offering(plan: Plan, names: list[str]) -> Plan:
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return replace(plan, options=msgspec.structs.replace(plan.options, tools=tools))
