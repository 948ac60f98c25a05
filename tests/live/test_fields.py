"""Every field of SGLang's request models and of the `openai` package's is honoured, refused, or cannot matter."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

from support.fields import fate
from support.frontend import CHAT, COMPLETIONS, RESPONSES, load

NATIVE = {*GenerateReqInput.__annotations__, *SamplingParams.__annotations__}
FIELDS = {
    CHAT: (protocol.ChatCompletionRequest, chat_params.CompletionCreateParamsStreaming),
    COMPLETIONS: (protocol.CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
    RESPONSES: (protocol.ResponsesRequest, response_create_params.ResponseCreateParamsStreaming),
}


@pytest.mark.parametrize("dialect", FIELDS)
def test_no_field_vanishes(folder, tokens, dialect):
    model, (sglang, openai) = load(folder), FIELDS[dialect]
    names = {*sglang.model_fields, *openai.__annotations__, *NATIVE}
    fates = {name: fate(model, tokens, dialect, name) for name in names}
    assert len(fates) > 100
    assert {name: each for name, each in fates.items() if each not in ("honoured", "refused", "cannot matter")} == {}
