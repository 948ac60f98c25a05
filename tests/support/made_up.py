"""Templates of formats that no declaration has."""

from support import models

PLAN = ("<plan>\n", "\n</plan>\n")
JSON_CALL = "<act>{{ call.name }}<with>{{ call.arguments | tojson }}</act>"
VALUE = "{{ value if value is string else value | tojson }}"
# No reader takes arguments in this shape.
LISTED_CALL = (
    "<act>{{ call.name }}{% for key, value in call.arguments.items() %} --{{ key }} {{ value }}{% endfor %}</act>"
)
MARKERS = ["<plan>", "</plan>", "<act>", "<with>", "</act>"]


def tagged(head, argument, tail):
    """NAME, KEY and VALUE stand for a call's parts."""
    argument = argument.replace("KEY", "{{ key }}").replace("VALUE", VALUE)
    loop = "{% for key, value in call.arguments.items() %}" + argument + "{% endfor %}"
    return head.replace("NAME", "{{ call.name }}") + loop + tail


ARGUMENTS = "{{ call.arguments | tojson }}"
ENVELOPE = '{"name": "{{ call.name }}", "arguments": ' + ARGUMENTS + "}"
KEYED = '{"{{ call.name }}": ' + ARGUMENTS + "}"
IN_CDATA = "{{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}"
SHAPES = {
    "keyed by name": {"call": f"<act>{KEYED}</act>"},
    "a list keyed by name": {"call": KEYED, "section": ("<act>[", "]</act>"), "between": ", "},
    "a section with no closer": {"section": ("<acts>\n", "")},
    "an ID first": {"call": "<act>{{ each.id }}<to>{{ call.name }}<with>" + ARGUMENTS + "</act>"},
    "an ID in the tag": {"call": '<act id="{{ each.id }}" name="{{ call.name }}">' + ARGUMENTS + "</act>"},
    "an ID and an envelope": {"call": '<act id="{{ each.id }}">' + ENVELOPE + "</act>"},
    "an envelope in another": {"call": '<act>{"id": "{{ each.id }}", "function": ' + ENVELOPE + "}</act>"},
    "a number first": {"call": "<act>{{ loop.index }}<to>{{ call.name }}<with>" + ARGUMENTS + "</act>"},
    "a number after the name": {"call": "<act>{{ call.name }}:{{ loop.index0 }}<with>" + ARGUMENTS + "</act>"},
    "JSON on the next line": {"call": "<act>{{ call.name }}\n" + ARGUMENTS + "</act>"},
    "JSON in brackets": {"call": "<act>{{ call.name }}(" + ARGUMENTS + ")</act>"},
    "lines with no closer": {"call": ENVELOPE, "section": ("<act>", ""), "between": "\n"},
    "keyed lines": {"call": KEYED, "section": ("<act>\n", "\n</act>"), "between": "\n"},
    "JSON in tags": {"call": tagged('<act name="NAME">', '<p name="KEY">{{ value | tojson }}</p>', "</act>")},
    "CDATA": {"call": tagged('<act name="NAME">', f'<p name="KEY">{IN_CDATA}</p>', "</act>")},
}


def template(*, block=PLAN, call=JSON_CALL, section=("", ""), between="", end="<|im_end|>"):
    source = (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        f"{{% if message.reasoning_content %}}{block[0]}{{{{ message.reasoning_content }}}}{block[1]}{{% endif %}}"
        "{{ message.content }}"
        f"{{% if message.tool_calls %}}{section[0]}"
        "{% for each in message.tool_calls %}{% set call = each.function %}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{section[1]}{{% endif %}}"
        f"{{% if message.role == 'assistant' %}}{end}{{% else %}}<|im_end|>{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # or Jinja would trim some


def build(folder, *, special=MARKERS, **parts):
    return models.byte_level(folder, special=[*models.SPECIAL, *special], markers=[], template=template(**parts))
