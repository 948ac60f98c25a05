"""The reference for serving. tests/live runs the guides to serving and deploying, with real models."""

import json
import re

from support.docs import ROOT
from support.models import TEMPLATE
from support.processes import eventually
from support.routers import SglangRouter
from tokenkeep.testing import Stream

REFUSES_LATE_SYSTEM = """
{%- for message in messages[1:] if message.role == "system" -%}
  {{- raise_exception("System message must be at the beginning.") -}}
{%- endfor -%}
"""


def last_prompt(reader):
    return reader.server.post("/detokenize", tokens=reader.engine.requests[-1]["input_ids"]).json()["text"]


def test_request_fields(reader):
    (reader.folder / "strict.jinja").write_text(REFUSES_LATE_SYSTEM + TEMPLATE)
    reader.serve("--chat-template", "strict.jinja")
    reader.follow("reference/api.md", "Request fields")


def test_replies_stops_and_calls(reader):
    reader.serve()
    reader.follow("reference/api.md", "Replies", "Stop strings", "Reasoning and tool calls")


def test_the_other_routes_and_errors(reader):
    reader.serve()
    reader.follow("reference/api.md", "Completions", "The tokenizer", "Errors")


def test_each_slip_in_the_table_is_repaired():
    section = (ROOT / "docs/reference/api.md").read_text().partition("### Slips")[2].partition("\n#")[0]
    slips = dict(re.findall(r"^\| (.+) \| `(.+)` \|$", section, re.MULTILINE))
    tools = [{"function": {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}}]
    assert len(slips) > 1
    for slip, output in slips.items():
        read = Stream.script(output, tool_call_parser="glm47", tools=tools).assert_laws()
        assert [(call.name, json.loads(call.arguments)) for call in read.calls] == [("weather", {"city": "Paris"})]
        assert [warning.code for warning in read.finish.warnings] == ([] if slip == "None" else ["repaired_call"])


def test_responses(reader):
    reader.serve()
    reader.follow("reference/dialects.md", "Responses")


def test_messages(reader):
    reader.serve()
    reader.follow("reference/dialects.md", "Messages")
    start, result = last_prompt(reader).split("Is it raining?")
    assert "search" in start and "weather" not in start
    assert '<tools>\n{"name": "weather", "parameters": {}}\n</tools>' in result


def test_starting_and_workers(reader):
    reader.follow("reference/server.md", "Starting", "Workers")
    assert reader.server.choice()["message"]["content"] == "Paris."


def test_keys(reader):
    reader.follow("reference/server.md", "Keys")
    assert reader.server.http.get("/v1/models").status_code == 401


def test_limits_health_and_metrics(reader):
    reader.serve().choice()
    eventually(lambda: "outcome=ok" in reader.server.log())
    reader.follow("reference/server.md", "Limits", "Health", "Logs and metrics")


def test_what_the_router_would_drop_bypasses_it(reader):
    with SglangRouter(reader.engine.url) as router:
        reader.serve("--backend", router.url)
        reader.follow("reference/router.md")
        assert "/generate" not in router.paths
    assert reader.engine.requests[-1]["sampling_params"]["logit_bias"] == {"42": -100}
