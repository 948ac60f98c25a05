"""How each family writes calls, spelled out apart from the library's declarations."""

import json
import re

from tokenkeep.declarations import markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS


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


def _coder(wrapper, pad="", spell=_value):
    def write(name, arguments):
        body = "".join(f"<parameter={key}>{pad}{spell(value)}{pad}</parameter>\n" for key, value in arguments.items())
        return f"<{wrapper}>\n<function={name}>\n{body}</function>\n</{wrapper}>"

    return lambda calls: _each(calls, write, "\n")


def _glm(gap):
    layout = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>{gap}"
    return lambda calls: _each(calls, lambda name, a: f"<tool_call>{name}{gap}{_tags(a, layout)}</tool_call>", gap)


def _dsml(prefix, section):
    def write(name, arguments):
        body = _tags(arguments, f'<{prefix}parameter name="{{0}}" string="{{2}}">{{1}}</{prefix}parameter>\n')
        return f'<{prefix}invoke name="{name}">\n{body}</{prefix}invoke>\n'

    return lambda calls: f"<{prefix}{section}>\n{_each(calls, write)}</{prefix}{section}>"


def _hunyuan(end):
    def write(name, arguments):
        body = _tags(arguments, f"<arg_key{end}{{}}</arg_key{end}\n<arg_value{end}{{}}</arg_value{end}\n")
        return f"<tool_call{end}{name}<tool_sep{end}\n{body}</tool_call{end}\n"

    return lambda calls: f"<tool_calls{end}\n{_each(calls, write)}</tool_calls{end}"


def _element(name, inner, **attributes):
    spelled = "".join(f' {key}="{value}"' for key, value in attributes.items())
    return f"<|open|>{name}{spelled}<|sep|>{inner}<|close|>{name}<|sep|>"


def _kimi_k3(write_body):
    def write(calls):
        each = (_element("call", write_body(a), tool=name, index=n) for n, (name, a) in enumerate(calls, 1))
        return _element("tools", "".join(each))

    return write


def _kimi_arguments(arguments):
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return "".join(
        _element("argument", _value(value), key=key, type=kinds.get(type(value), "number"))
        for key, value in arguments.items()
    )


def _nested(value):
    if not isinstance(value, dict | list):
        return "" if value is None else _value(value)
    members = value.items() if isinstance(value, dict) else (("item", each) for each in value)
    return "".join(f"§<{key}>{_nested(each)}§</{key}>" for key, each in members)


def _minimax_m3(calls):
    inner = _each(calls, lambda name, arguments: f'§<invoke name="{name}">{_nested(arguments)}§</invoke>\n')
    return f"§<tool_call>\n{inner}§</tool_call>".replace("§", "]<]minimax[>[")


def _gemma(value):
    if isinstance(value, dict):
        keys = {key: key if key.isalpha() else _gemma(key) for key in value}
        return "{" + ",".join(f"{keys[key]}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _python(spell, between=", "):
    def write(name, arguments):
        return f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"

    return lambda calls: _each(calls, write, between)


def _json_within_python(value):
    return json.dumps(value) if isinstance(value, dict | list) else repr(value)


def _double_quoted(value):
    return json.dumps(value) if isinstance(value, str) else _json_within_python(value)


def _cohere(calls):
    each = (
        json.dumps({"tool_call_id": str(n), "tool_name": name, "parameters": a}) for n, (name, a) in enumerate(calls)
    )
    return "<|START_ACTION|>[\n    " + ",\n    ".join(each) + "\n]<|END_ACTION|>"


def _muse(name, arguments):
    body = _tags(arguments, '<atem:parameter name="{}">{}</atem:parameter>\n')
    invoke = f'<atem:invoke name="{name}">\n{body}</atem:invoke>\n'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}</atem:function_calls>"


def _inkling(name, arguments):
    return f'{name}<|content_invoke_tool_json|>{{"name":"{name}","args":{json.dumps(arguments)}}}<|end_message|>'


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
    "qwen3_coder": _coder("tool_call", "\n"),
    "mimo": _coder("tool_call"),
    "seed_oss": _coder("seed:tool_call", spell=str),
    "seed_oss, with JSON": _coder("seed:tool_call"),
    "kimi_k3": _kimi_k3(_kimi_arguments),
    "kimi_k3, as JSON": _kimi_k3(lambda arguments: _element("json", json.dumps(arguments), type="object")),
    "hunyuan": _hunyuan(":opensource>"),
    "hunyuan:preview": _hunyuan(">"),
    "minimax-m3": _minimax_m3,
    "gemma4": lambda calls: _each(calls, lambda name, a: f"<|tool_call>call:{name}{_gemma(a)}<tool_call|>"),
    "pythonic": lambda calls: f"<|python_start|>[{_python(repr)(calls)}]<|python_end|>",
    "pythonic, bare": lambda calls: f"[{_python(_double_quoted)(calls)}]",
    "lfm2": lambda calls: f"<|tool_call_start|>[{_python(_json_within_python)(calls)}]<|tool_call_end|>",
    "olmo3": lambda calls: "<function_calls>" + _python(json.dumps, "\n")(calls) + "</function_calls>",
    "cohere_command4": _cohere,
    "muse": lambda calls: _each(calls, _muse, "<|eom|><|start|>assistant") + "<|eot|>",
    "inkling": lambda calls: _each(calls, _inkling, "<|message_model|>"),
    "kimi_k2": lambda calls: f"<|tool_calls_section_begin|>{_each(calls, _kimi)}<|tool_calls_section_end|>",
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "deepseekv3": lambda calls: _deepseek(
        calls, lambda name, a: f"function<｜tool▁sep｜>{name}\n```json\n{json.dumps(a)}\n```", "\n"
    ),
    "deepseekv31": lambda calls: _deepseek(calls, lambda name, a: f"{name}<｜tool▁sep｜>{json.dumps(a)}"),
    "deepseekv32": _dsml("｜DSML｜", "function_calls"),
    "deepseekv4": _dsml("｜DSML｜", "tool_calls"),
    "deepseekv41": _dsml("｜DSML｜ ", "calls"),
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


# For each family that does not write `<think>`: its reasoning, its answer, and what stands between two messages.
TURNS = {
    "mistral": ("[THINK]{}[/THINK]", "{}", ""),
    "seed_oss": ("<seed:think>{}</seed:think>", "{}", ""),
    "hunyuan": ("<think:opensource>{}</think:opensource>", "{}", ""),
    "minimax-m3": ("<mm:think>{}</mm:think>", "{}", ""),
    "gemma4": ("<|channel>thought\n{}\n<channel|>", "{}", ""),
    "kimi_k3": (_element("think", "{}"), _element("response", "{}"), ""),
    "cohere_command4": ("<|START_THINKING|>{}<|END_THINKING|>", "<|START_TEXT|>{}<|END_TEXT|>", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>{}<|end|>",
        "<|channel|>final<|message|>{}<|end|>",
        "<|start|>assistant",
    ),
    "muse": (" to=self<|message|>{}<|eom|>", " to=user<|message|>{}<|eom|>", "<|start|>assistant"),
    "inkling": ("<|content_thinking|>{}<|end_message|>", "<|content_text|>{}<|end_message|>", "<|message_model|>"),
}


def family_of(style):
    return style.partition(",")[0]


def turn_of(style):
    return TURNS.get(family_of(style), ("<think>\n{}\n</think>\n\n", "{}", ""))


def parsers_of(style):
    name = family_of(style)
    return {"tool_call_parser": name, "reasoning_parser": name if name in TURNS else "qwen3"}


def write_turn(style, reasoning, content, calls):
    thought, answer, between = turn_of(style)
    if calls:
        answer = answer.replace("final", "commentary")
    parts = reasoning and thought.format(reasoning), content and answer.format(content), calls and WRITERS[style](calls)
    return between.join(filter(None, parts)) + ("<|close|>message<|sep|>" if family_of(style) == "kimi_k3" else "")


def markers_for(style):
    names = parsers_of(style)
    return markers_of(REASONING_FORMATS[names["reasoning_parser"]], TOOL_FORMATS[names["tool_call_parser"]])


def split_at_random(output, style, mode, chance):
    """Cuts anywhere, even inside characters. Markers that are tokens stay whole."""
    tokens = [m for m in markers_for(style) if mode["markers"] == "token" and re.fullmatch(rb"<.+>|\[.+\]", m)]
    pieces = []
    for part in re.split(b"(%s)" % b"|".join(map(re.escape, tokens)), output.encode()) if tokens else [output.encode()]:
        cuts = [] if part in tokens else [cut for cut in range(1, len(part)) if chance.random() < 0.3]
        pieces += [part[start:end] for start, end in zip([0, *cuts], [*cuts, len(part)], strict=True)]
    return [piece for piece in pieces if piece]
