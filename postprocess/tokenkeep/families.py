"""How each model family writes reasoning and tool calls, under SGLang's names where it has one.

`NAME:VARIANT` is another spelling that SGLang's parser of that name reads too.
"""

from msgspec.structs import replace

from .declarations import Block, Braces, Calls, Envelope, Json, NestedTags, Python, Series, Tags

THINK = Block("<think>", "</think>")

HARMONY = Series(
    start="<|start|>",
    role="assistant",
    reasoning=("<|channel|>", "analysis", "<|message|>"),
    answer=("<|channel|>", "final", "<|message|>"),
    before_name=("<|channel|>", "commentary", " ", "to=", "functions."),
    after_name=(" ", "<|constrain|>", "json", "<|message|>"),
    recipient="to=",
    namespace="functions.",
    end="<|end|>",
    turn_ends=("<|call|>", "<|return|>"),
    header_markers=("<|channel|>",),
)

_MUSE = Series(
    start="<|start|>",
    role="assistant",
    reasoning=(" ", "to=", "self", "<|message|>"),
    answer=(" ", "to=", "user", "<|message|>"),
    before_name=(" ", "to="),
    after_name=("<|message|>",),
    recipient="to=",
    not_tools=("self", "user", "commentary"),
    calls=Calls(
        section_open=("<atem:function_calls>", "\n"),
        head=('<atem:invoke name="',),
        separator=('">', "\n"),
        body=Tags(('<atem:parameter name="',), ('">',), ("</atem:parameter>", "\n"), escaped=True),
        tail=("</atem:invoke>",),
        between="\n",
        section_close=("\n", "</atem:function_calls>"),
    ),
    end="<|eom|>",
    turn_ends=("<|eot|>",),
)

_INKLING = Series(
    start="<|message_model|>",
    reasoning=("<|content_thinking|>",),
    answer=("<|content_text|>",),
    calls=Calls(head=("<|content_invoke_tool_json|>",), body=Envelope("args", compact=True)),
    end="<|end_message|>",
    header_markers=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
)

_COHERE_BLOCK = Block("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>")

REASONING_FORMATS: dict[str, Block | Series] = {
    **dict.fromkeys(["qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "glm45", "kimi_k2", "minimax"], THINK),
    **dict.fromkeys(["deepseek-v4", "deepseek-v41", "mimo", "nemotron_3", "hunyuan:preview"], THINK),
    "mistral": Block("[THINK]", "[/THINK]"),
    "gemma4": Block("<|channel>thought", "<channel|>"),
    "minimax-m3": Block("<mm:think>", "</mm:think>", lone_close=True),
    "hunyuan": Block("<think:opensource>", "</think:opensource>"),
    "seed_oss": Block("<seed:think>", "</seed:think>"),
    "kimi_k3": Block(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_open="<|open|>response<|sep|>",
        answer_close="<|close|>response<|sep|>",
        turn_close="<|close|>message<|sep|>",
        closed_by_openers=True,
    ),
    "cohere_command4": _COHERE_BLOCK,
    "cohere_command4:response": replace(
        _COHERE_BLOCK, answer_open="<|START_RESPONSE|>", answer_close="<|END_RESPONSE|>"
    ),
    "gpt-oss": HARMONY,
    "muse": _MUSE,
    "inkling": _INKLING,
}

_HERMES = Calls(head=("<tool_call>", "\n"), body=Envelope(), tail=("\n", "</tool_call>"), between="\n")

_GLM = Calls(
    head=("<tool_call>",),
    body=Tags(("<arg_key>",), ("</arg_key>", "<arg_value>"), ("</arg_value>",)),
    tail=("</tool_call>",),
)

_GLM_WITH_NEWLINES = replace(
    _GLM,
    separator=("\n",),
    body=Tags(("<arg_key>",), ("</arg_key>", "\n", "<arg_value>"), ("</arg_value>", "\n")),
    between="\n",
)

_DEEPSEEK = Calls(
    section_open=("<｜tool▁calls▁begin｜>",),
    head=("<｜tool▁call▁begin｜>",),
    separator=("<｜tool▁sep｜>",),
    body=Json(),
    tail=("<｜tool▁call▁end｜>",),
    section_close=("<｜tool▁calls▁end｜>",),
)

_MINIMAX = "]<]minimax[>["


def _coder(wrapper: str, *, pad: str = "", python_values: bool = False) -> Calls:
    return Calls(
        head=(f"<{wrapper}>", "\n", "<function="),
        separator=(">", "\n"),
        body=Tags(("<parameter=",), (">",), ("</parameter>", "\n"), pad=pad, python_values=python_values),
        tail=("</function>", "\n", f"</{wrapper}>"),
        between="\n",
    )


def _dsml(prefix: str, section: str) -> Calls:
    return Calls(
        section_open=(f"<{prefix}{section}>", "\n"),
        head=(f'<{prefix}invoke name="',),
        separator=('">', "\n"),
        body=Tags((f'<{prefix}parameter name="',), ('">',), (f"</{prefix}parameter>", "\n"), string_flag='" string="'),
        tail=(f"</{prefix}invoke>",),
        between="\n",
        section_close=("\n", f"</{prefix}{section}>"),
        other_openers=tuple(
            f"<{prefix}{name}>" for name in ("function_calls", "tool_calls", "calls") if name != section
        ),
    )


def _hunyuan(suffix: str) -> Calls:
    key, value = f"arg_key{suffix}", f"arg_value{suffix}"
    return Calls(
        section_open=(f"<tool_calls{suffix}>", "\n"),
        head=(f"<tool_call{suffix}>",),
        separator=(f"<tool_sep{suffix}>", "\n"),
        body=Tags((f"<{key}>",), (f"</{key}>", "\n", f"<{value}>"), (f"</{value}>", "\n")),
        tail=(f"</tool_call{suffix}>",),
        between="\n",
        section_close=("\n", f"</tool_calls{suffix}>"),
    )


TOOL_FORMATS: dict[str, Calls | Series] = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], _HERMES),
    "qwen3_coder": _coder("tool_call", pad="\n"),
    "mimo": _coder("tool_call"),
    "seed_oss": _coder("seed:tool_call", python_values=True),
    "kimi_k2": Calls(
        section_open=("<|tool_calls_section_begin|>",),
        head=("<|tool_call_begin|>",),
        separator=("<|tool_call_argument_begin|>",),
        body=Json(),
        tail=("<|tool_call_end|>",),
        section_close=("<|tool_calls_section_end|>",),
        numbered="functions.",
    ),
    "kimi_k3": Calls(
        section_open=("<|open|>tools<|sep|>",),
        head=('<|open|>call tool="',),
        index_marker='" index="',
        separator=('"<|sep|>',),
        body=Tags(
            ('<|open|>argument key="',),
            ('"<|sep|>',),
            ("<|close|>argument<|sep|>",),
            type_flag='" type="',
            escaped=True,
            around_json=('<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"),
        ),
        tail=("<|close|>call<|sep|>",),
        section_close=("<|close|>tools<|sep|>",),
    ),
    **dict.fromkeys(["glm45", "glm"], _GLM_WITH_NEWLINES),
    "glm47": _GLM,
    "hunyuan": _hunyuan(":opensource"),
    "hunyuan:preview": _hunyuan(""),
    "deepseekv3": replace(
        _DEEPSEEK,
        head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
        separator=("\n", "```json", "\n"),
        tail=("\n", "```", "<｜tool▁call▁end｜>"),
        between="\n",
    ),
    "deepseekv31": _DEEPSEEK,
    "deepseekv32": _dsml("｜DSML｜", "function_calls"),
    "deepseekv4": _dsml("｜DSML｜", "tool_calls"),
    "deepseekv41": _dsml("｜DSML｜ ", "calls"),
    "minimax-m2": Calls(
        section_open=("<minimax:tool_call>", "\n"),
        head=('<invoke name="',),
        separator=('">', "\n"),
        body=Tags(('<parameter name="',), ('">',), ("</parameter>", "\n")),
        tail=("</invoke>",),
        between="\n",
        section_close=("\n", "</minimax:tool_call>"),
    ),
    "minimax-m3": Calls(
        section_open=(f"{_MINIMAX}<tool_call>", "\n"),
        head=(f'{_MINIMAX}<invoke name="',),
        separator=('">',),
        body=NestedTags(_MINIMAX),
        tail=(f"{_MINIMAX}</invoke>",),
        between="\n",
        section_close=("\n", f"{_MINIMAX}</tool_call>"),
    ),
    "gemma4": Calls(head=("<|tool_call>", "call:"), body=Braces('<|"|>'), tail=("<tool_call|>",)),
    "llama3": Calls(head=("<|python_tag|>",), body=Envelope("parameters"), between="; ", bare=True),
    "pythonic": Calls(
        section_open=("<|python_start|>", "["),
        body=Python(all_quoted=True),
        between=", ",
        section_close=("]", "<|python_end|>"),
        bare=True,
    ),
    "lfm2": Calls(
        section_open=("<|tool_call_start|>", "["),
        body=Python(quote="'"),
        between=", ",
        section_close=("]", "<|tool_call_end|>"),
    ),
    "olmo3": Calls(
        section_open=("<function_calls>",),
        body=Python(json_words=True),
        between="\n",
        section_close=("</function_calls>",),
    ),
    "cohere_command4": Calls(
        section_open=("<|START_ACTION|>", "[", "\n    "),
        body=Envelope("parameters", name_key="tool_name", id_key="tool_call_id"),
        between=",\n    ",
        section_close=("\n", "]", "<|END_ACTION|>"),
    ),
    "mistral": Calls(
        head=("[TOOL_CALLS]",), separator=("[ARGS]",), body=Json(), id_marker="[CALL_ID]", short_ids=True, array=True
    ),
    "gpt-oss": HARMONY,
    "muse": _MUSE,
    "inkling": _INKLING,
}
