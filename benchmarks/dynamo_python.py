"""A case through Dynamo's Python postprocessor, in the peers' environment."""

from typing import Any

import msgspec
from dynamo.frontend.sglang_prepost import SglangStreamingPostProcessor, convert_tools, create_parsers

from tokenkeep import Step

from .cases import Case, timed
from .workloads import REASONING_PARSER, TOOL_PARSER

_encode = msgspec.json.Encoder().encode  # the same as ours, so that the encoder is not what is compared


def run_dynamo(tokenizer: Any, case: Case) -> tuple[float, bytes]:
    request = case.request
    calls, reasoning = create_parsers(
        request, tool_call_parser_name=TOOL_PARSER, reasoning_parser_name=REASONING_PARSER
    )
    processor = SglangStreamingPostProcessor(
        tokenizer=tokenizer,
        tool_call_parser=calls,
        reasoning_parser=reasoning,
        sglang_tools=convert_tools(request.get("tools")),
        tool_call_parser_name=TOOL_PARSER,
        eos_token_ids=[tokenizer.eos_token_id],
        stop_strings=set(request["stop"]),
    )

    def process(output: dict[str, Any]) -> bytes:
        choice = processor.process_output(output)
        return b'data: {"choices":[%s]}\n\n' % _encode(choice) if choice else b""

    return timed(process, [_output(step) for step in case.steps()])


def _output(step: Step) -> dict[str, Any]:
    top = [[{"token_id": token, "logprob": score} for score, token in row] for row in step.alternatives]
    return {
        "token_ids": step.ids,
        "log_probs": step.logprobs or None,
        "top_logprobs": top or None,
        "finish_reason": step.finish,
    }
