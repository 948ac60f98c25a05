"""How each family writes calls, spelled out apart from the library's declarations."""

import json


def _value(value):
    return value if isinstance(value, str) else json.dumps(value)


def _envelope(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _each(calls, write, between=""):
    return between.join(write(name, arguments) for name, arguments in calls)


def _tags(arguments, layout):
    return "".join(layout.format(key, _value(v), str(isinstance(v, str)).lower()) for key, v in arguments.items())


def _deepseek(calls, write, between=""):
    inner = _each(calls, lambda *call: f"<｜tool▁call▁begin｜>{write(*call)}<｜tool▁call▁end｜>", between)
    return f"<｜tool▁calls▁begin｜>{inner}<｜tool▁calls▁end｜>"


def _qwen3_coder(name, arguments):
    body = _tags(arguments, "<parameter={}>\n{}\n</parameter>\n")
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def _glm(gap):
    layout = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>{gap}"
    return lambda calls: _each(calls, lambda name, a: f"<tool_call>{name}{gap}{_tags(a, layout)}</tool_call>", gap)


def _dsml(name, arguments):
    body = _tags(arguments, '<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
    return f'<｜DSML｜invoke name="{name}">\n{body}</｜DSML｜invoke>\n'


def _minimax(name, arguments):
    body = _tags(arguments, '<parameter name="{}">{}</parameter>\n')
    return f'<invoke name="{name}">\n{body}</invoke>\n'


def _kimi(name, arguments):
    return f"<|tool_call_begin|>functions.{name}:7<|tool_call_argument_begin|>{json.dumps(arguments)}<|tool_call_end|>"


def _harmony(header):
    write = lambda name, arguments: f"{header.format(name)}<|message|>{json.dumps(arguments)}<|call|>"  # noqa: E731
    return lambda calls: _each(calls, write, "<|start|>assistant")


WRITERS = {
    "hermes": lambda calls: _each(calls, lambda *call: f"<tool_call>\n{_envelope(*call)}\n</tool_call>", "\n"),
    "hermes, name last": lambda calls: _each(
        calls, lambda name, a: f"<tool_call>{json.dumps({'arguments': a, 'name': name})}</tool_call>"
    ),
    "hermes, quoted": lambda calls: _each(
        calls, lambda name, a: f"<tool_call>{_envelope(name, json.dumps(a))}</tool_call>"
    ),
    "qwen3_coder": lambda calls: _each(calls, _qwen3_coder, "\n"),
    "kimi_k2": lambda calls: f"<|tool_calls_section_begin|>{_each(calls, _kimi)}<|tool_calls_section_end|>",
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "deepseekv3": lambda calls: _deepseek(
        calls, lambda name, a: f"function<｜tool▁sep｜>{name}\n```json\n{json.dumps(a)}\n```", "\n"
    ),
    "deepseekv31": lambda calls: _deepseek(calls, lambda name, a: f"{name}<｜tool▁sep｜>{json.dumps(a)}"),
    "deepseekv32": lambda calls: f"<｜DSML｜function_calls>\n{_each(calls, _dsml)}</｜DSML｜function_calls>",
    "minimax-m2": lambda calls: f"<minimax:tool_call>\n{_each(calls, _minimax)}</minimax:tool_call>",
    "llama3": lambda calls: "<|python_tag|>" + _each(calls, lambda *call: _envelope(*call, "parameters"), "; "),
    "llama3, bare": lambda calls: _each(calls, lambda *call: _envelope(*call, "parameters"), "\n"),
    "mistral": lambda calls: _each(calls, lambda name, a: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(a)}"),
    "mistral, with IDs": lambda calls: _each(
        calls, lambda name, a: f"[TOOL_CALLS]{name}[CALL_ID]abcdef123[ARGS]{json.dumps(a)}"
    ),
    "mistral, array": lambda calls: f"[TOOL_CALLS][{_each(calls, _envelope, ', ')}]",
    "gpt-oss": _harmony("<|channel|>commentary to=functions.{} <|constrain|>json"),
    "gpt-oss, recipient first": _harmony(" to=functions.{}<|channel|>commentary json"),
}


def parsers_of(style):
    name = style.partition(",")[0]
    return {"tool_call_parser": name, "reasoning_parser": name if name in ("mistral", "gpt-oss") else "qwen3"}


def write_turn(style, reasoning, content, calls):
    written = WRITERS[style](calls) if calls else ""
    if style.startswith("gpt-oss"):
        texts = [("analysis", reasoning), ("commentary" if calls else "final", content)]
        messages = [f"<|channel|>{channel}<|message|>{text}<|end|>" for channel, text in texts if text]
        return "<|start|>assistant".join(filter(None, [*messages, written]))
    block = "[THINK]{}[/THINK]" if style.startswith("mistral") else "<think>\n{}\n</think>\n\n"
    return (block.format(reasoning) if reasoning else "") + content + written
