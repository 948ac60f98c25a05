"""The scripted engine as a worker of Dynamo's, in its environment: `... PORT MODEL_FOLDER REASONING TOOLS`."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvloop
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

from .engine import Engine
from .workloads import logprob


async def _main(port: int, folder: str, reasoning_parser: str, tool_parser: str) -> None:
    engine = Engine()

    async def generate(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        seed = request["sampling_options"]["seed"] or 0
        ids = engine.script(seed).ids
        async for position in engine.positions(seed):
            finish = {"finish_reason": "stop"} if position == len(ids) - 1 else {}
            yield {"token_ids": [ids[position]], "log_probs": [logprob(position)], **finish}

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    config = ModelRuntimeConfig()
    config.reasoning_parser, config.tool_call_parser = reasoning_parser, tool_parser
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat,
        endpoint,
        folder,
        "scripted",
        worker_type=WorkerType.Aggregated,
        runtime_config=config,
    )
    await engine.listen(port)
    await endpoint.serve_endpoint(generate)


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), *sys.argv[2:]))
