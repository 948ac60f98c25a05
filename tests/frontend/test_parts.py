"""Small parts whose promises are hard to reach by a request."""

import json

import pytest

from tokenkeep_frontend.core.packed import as_json_items, pack
from tokenkeep_frontend.prompt.schemas import COMBINING, simplify
from tokenkeep_frontend.server.routing import Route, Router


def test_a_schema_that_doubles_at_each_step_stays_small():
    steps = {f"d{n}": {"properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/d{n + 1}"})} for n in range(40)}
    schema = {"type": "object", "properties": {"at": {"$ref": "#/$defs/d0"}}, "$defs": steps}
    assert len(json.dumps(simplify(schema, COMBINING))) < 10 * len(json.dumps(schema))


@pytest.mark.parametrize("largest", [0, 9, 2**18 - 1, 2**18, 2**20 - 1, 2**20, 2**32 - 1])
@pytest.mark.parametrize("count", [0, 5000])
def test_packed_ids_as_json(count, largest):
    ids = [largest, *(n * 53 % (largest + 1) for n in range(count)), largest]
    assert json.loads(b"[%b]" % as_json_items(pack(ids))) == ids


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/episodes/a.1/v1/models/org/name", [{"episode": "a.1", "model": "org/name"}]),
        ("/episodes/a/b/v1/models/name", []),
        ("/episodes/a/v1/models/", []),
        ("/a.b", [{}, {}]),
        ("/aXb", []),
    ],
)
def test_routes_with_parameters(path, parameters):
    routes = [("GET", "/episodes/{episode}/v1/models/{model:path}"), ("GET", "/a.b"), ("PUT", "/a.b")]
    router = Router(Route(method, template, None) for method, template in routes)
    assert [found for _, found in router.match(path)] == parameters
