"""The guide to serving, with the real models whose tokens it shows."""

from live.conftest import GRANITE, INCREMENTAL, without_admin_key
from support.docs import Reader, live_blocks
from support.processes import serving


def test_the_guide_to_serving(granite_engine, engine, tokens, tmp_path):
    assert live_blocks("guides/serve.md") == [
        "tokenkeep serve\n",
        f"python -m sglang.launch_server --model-path {GRANITE} {INCREMENTAL}\n",  # as granite_engine is started
    ]
    with Reader(tmp_path, engine, tokens) as reader:
        with serving(env=without_admin_key()) as local:
            reader.stand_ins["http://127.0.0.1:8000"] = local.url
            reader.follow("guides/serve.md", "Get every token", "Stream, and stop early")

        reader.stand_ins["http://127.0.0.1:30000"] = granite_engine
        reader.follow("guides/serve.md", "Put it in front of SGLang")
        reader.names["client"] = reader.server.openai  # a reader's second server has the same port, but ours does not
        reader.follow("guides/serve.md", "Call a tool")
