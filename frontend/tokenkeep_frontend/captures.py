"""A bare capture of SGLang's `/generate`, as if it had been recorded."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokenkeep import CallPart, Keeper, Step
from tokenkeep.recording import VERSION, EndLine, Recording, RequestLine, merge

from .api.plan import Plan
from .api.planning import plan_request
from .api.routes import CHAT, ROUTES
from .engines.base import Job
from .engines.sglang_events import EventReader
from .errors import ApiError, CommandError, engine_fault
from .model import Model
from .prompts.template import SAMPLE_NAME, SAMPLE_QUESTION
from .saved import Saved


@dataclass(kw_only=True)
class _PlanWithoutPrompt(Plan):
    """The prompt is not known and not reported. The output is read as following the template's usual ending."""

    usual_prompt: list[int]

    def keeper(self, choice: int) -> Keeper:
        return Keeper(self.vocabulary, self.options, self.usual_prompt)


def read_capture(saved: Saved, model: Model, request: dict[str, Any], *, stream: bool) -> tuple[Plan, Recording]:
    """`request` may be the body that went to `/generate`, or a chat request, or empty."""
    if not all("meta_info" in event or "error" in event for event in saved.documents):
        raise CommandError("this is not a reply of /generate: for a chat reply, use `tokenkeep inspect`")
    infos = [info for event in saved.documents if isinstance(info := event.get("meta_info"), dict)]
    scored = any(info.get("output_token_logprobs") for info in infos)
    ranked = next((len(rows[0] or ()) for info in infos if (rows := info.get("output_top_logprobs"))), 0)
    body: dict[str, Any] = {"logprobs": scored, "top_logprobs": ranked, "return_token_ids": True}
    if "sampling_params" in request or "text" in request:
        body |= {key: value for key, value in (request.get("sampling_params") or {}).items() if key == "stop_token_ids"}
        body["input_ids"] = request.get("input_ids") or model.encoder.encode(
            request.get("text", ""), add_special_tokens=True
        )
    else:
        body |= request
    has_prompt = "input_ids" in body or "messages" in body
    body |= {"n": 1, "stream": stream, "stream_options": {"include_usage": True}}
    if not has_prompt:
        body |= {"messages": [SAMPLE_QUESTION]} if model.template.source else {"input_ids": [0]}
    plan = plan_request(model, ROUTES[CHAT].parse(body))
    if not has_prompt:
        plan = _PlanWithoutPrompt(
            request=plan.request,
            prompts=[[]],
            options=plan.options,
            vocabulary=plan.vocabulary,
            model=plan.model,
            usual_prompt=plan.prompts[0],
        )

    steps, end = _steps(saved, plan.job(0))
    if "tools" not in request and plan.options.tool_call_parser and steps:
        plan = _offering(plan, _tools_called(plan, steps))
    head = RequestLine(VERSION, CHAT, plan.id, plan.created, plan.model, body)
    return plan, Recording(head, plan.prompts, 1, plan.options, plan.vocabulary, [(0, step) for step in steps], end)


def _steps(saved: Saved, job: Job) -> tuple[list[Step], EndLine]:
    reader, steps = EventReader(job), []
    try:
        for event in saved.documents:
            steps.append(reader.read(msgspec.json.encode(event)))
            if reader.finished:
                return steps, EndLine("ok")
        raise engine_fault("broke off before the end of the output")
    except ApiError as error:
        return steps, EndLine("error", error.status, error.fields())


def _tools_called(plan: Plan, steps: list[Step]) -> list[str]:
    """A capture does not say which tools were offered, so take it that those which the model called were."""
    events = _offering(plan, [SAMPLE_NAME]).keeper(0).feed(merge(steps)).events
    return [event.name for event in events if isinstance(event, CallPart) and event.name] or [SAMPLE_NAME]


def _offering(plan: Plan, names: list[str]) -> Plan:
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return replace(plan, options=msgspec.structs.replace(plan.options, tools=tools))
