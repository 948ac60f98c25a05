"""Prompts that Python makes, against those of SGLang's own code. No server is needed."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat, normalize_assistant_tool_call_arguments
from sglang.srt.entrypoints.openai.serving_deepseek_recipe import DeepSeekRecipeChatEncodingAdapter

from live.conftest import IS_1_0
from support.histories import call, calling, result, say
from support.models import TOOLS
from support.without_templates import DEEPSEEK_MARKERS, END, chat_model, deepseek, kimi_k3, prompt_ids

STRICT_SCHEMA = TOOLS[1]["function"]["parameters"] | {"required": ["dry", "cmd"]}
STRICT_TOOLS = [{"type": "function", "function": {"name": "run", "parameters": STRICT_SCHEMA, "strict": True}}]
KIMI_MARKERS = ["<|end_of_msg|>", "<|open|>", "<|sep|>", "<|kimi_image_placeholder|>"]
WORDS = ["tea", " tea", "Paris.", "\n\n", " ", "12", "naïve 茶 🍵", '"', "<tool_result>"]
ARGUMENTS = ["{}", '{"cmd":"ls","dry":true}', '{"-x": 1.50, "big": 1e3, "é": {"a": [null, "</think><|sep|>"]}}']


@st.composite
def requests(draw, markers, efforts):
    """Those that SGLang takes as they are."""
    texts = st.lists(st.sampled_from(WORDS + markers), max_size=4).map("".join)
    # A closer in an answer is read as the end of reasoning that was delivered raw.
    answers = texts.map(lambda text: "So " + text.replace("</think>", ""))
    messages = [say(role, draw(texts)) for role in draw(st.sampled_from([[], ["system"], ["developer"]]))]
    messages.append(say("user", draw(texts)))
    for number, kind in enumerate(draw(st.lists(st.sampled_from(["answer", "calls", "user", "system"]), max_size=4))):
        reasoning = draw(st.sampled_from([{}, {"reasoning_content": draw(texts)}]))
        if kind == "answer":
            messages += [say("assistant", draw(answers), **reasoning), say("user", draw(texts))]
        elif kind == "calls":
            ids = [f"call{number}{index}" for index in range(draw(st.integers(1, 2)))]
            calls = [call(each, draw(st.sampled_from(ARGUMENTS))) for each in ids]
            messages.append(calling(*calls, content=draw(st.just("") | answers)) | reasoning)
            messages += [result(each, draw(texts)) for each in ids]
        else:
            messages.append(say(kind, draw(texts)))
    switches = [{}, *({"chat_template_kwargs": {"thinking": on}} for on in (True, False))]
    body = {"messages": messages} | draw(st.sampled_from(switches + [{"reasoning_effort": each} for each in efforts]))
    return body | draw(st.sampled_from([{}, {"tools": TOOLS}, {"tools": STRICT_TOOLS}]))


@pytest.fixture(scope="module", params=["V4", "V4.1"])
def deepseeks(request, tmp_path_factory):
    """Ours, and SGLang's."""
    model = chat_model(deepseek(tmp_path_factory.mktemp("deepseek"), request.param))
    unset = dict.fromkeys(["reasoning_parser", "tool_call_parser", "chat_hooks", "default_chat_template_kwargs"])
    spec = {"V4": "dsv4", "V4.1": "dsv41"}[request.param]
    adapter = DeepSeekRecipeChatEncodingAdapter(chat_encoding_spec=spec, tokenizer=model.tokenizer, **unset)

    def theirs(body):
        request = ChatCompletionRequest(**json.loads(json.dumps(body)))
        tools = [tool.model_dump() for tool in request.tools] if request.tools else None
        thinking = OpenAIServingChat._thinking_requested(None, request)
        return adapter.encode_messages(messages=[], request=request, tools=tools, thinking=thinking, image_data=[])

    return model, theirs


@pytest.fixture(scope="module")
def kimis(tmp_path_factory):
    model = chat_model(kimi_k3(tmp_path_factory.mktemp("kimi")))
    chat = object.__new__(OpenAIServingChat)
    chat.chat_encoding_spec, chat._encoding_adapter, chat._reasoning_detector = "kimi_k3", None, None
    chat.tokenizer_manager = SimpleNamespace(tokenizer=model.tokenizer)
    if IS_1_0:
        from sglang.srt.entrypoints.openai.serving_kimi_k3 import KimiK3ChatEncodingAdapter

        hooks = SimpleNamespace(
            effective_tools=chat._effective_tools,
            split_assistant_prefix=chat._handle_last_assistant_message,
            append_assistant_prefix=chat._append_assistant_prefix_to_prompt_ids,
        )
        config = SimpleNamespace(model_type="kimi_k3")
        chat._encoding_adapter = KimiK3ChatEncodingAdapter(
            tokenizer=model.tokenizer, hf_config=config, chat_hooks=hooks
        )

    def theirs(body):
        request = ChatCompletionRequest(**json.loads(json.dumps(body)))
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        for message in messages:
            normalize_assistant_tool_call_arguments(message, strict=False)
        return chat._encode_messages(messages, request, None, image_data=[])

    return model, theirs


@settings(max_examples=500)
@given(body=requests([END, *DEEPSEEK_MARKERS], ["none", "minimal", "low", "medium", "high", "xhigh", "max"]))
def test_deepseeks_ids_are_sglangs(deepseeks, body):
    model, theirs = deepseeks
    assert prompt_ids(model, **body) == theirs(body)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("final", [{"content": "It is </b>"}, {"content": "", "reasoning_content": "I need"}])
def test_deepseek_continues_a_message_as_in_sglang(deepseeks, thinking, final):
    model, theirs = deepseeks
    body = {"messages": [say("user", "Time?"), {"role": "assistant", **final}], "continue_final_message": True}
    body["chat_template_kwargs"] = {"thinking": thinking}
    assert prompt_ids(model, **body) == theirs(body)


@pytest.mark.parametrize("deepseeks", ["V4.1"], indirect=True)
@pytest.mark.parametrize("effort", [0.0, 0.3, 0.99])
def test_a_fraction_of_effort_is_written_as_in_sglang(deepseeks, effort):
    model, theirs = deepseeks
    body = {"messages": [say("system", "<think> Reasoning Effort: 75"), say("user", "Hi")], "reasoning_effort": effort}
    assert prompt_ids(model, **body) == theirs(body)


@settings(max_examples=500)
@given(body=requests(KIMI_MARKERS, ["none", "low", "high", "max"]))
def test_a_tokenizer_classs_ids_are_sglangs(kimis, body):
    model, theirs = kimis
    assert prompt_ids(model, **body) == theirs(body)


def test_a_tokenizer_class_continues_an_answer_as_in_sglang(kimis):
    model, theirs = kimis
    body = {"messages": [say("user", "Time?<|sep|>"), say("assistant", "It is ")], "continue_final_message": True}
    body["reasoning_effort"] = "none"
    assert prompt_ids(model, **body) == theirs(body)
