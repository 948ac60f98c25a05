"""The scripted engine as a worker of Dynamo's, in its environment: `... PORT MODEL_FOLDER REASONING TOOLS`."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvloop
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from tokenizers import Tokenizer

from .engine import Engine
from .workloads import logprob, ranking


async def _main(port: int, folder: str, reasoning_parser: str, tool_parser: str) -> None:
    engine, tokenizer = Engine(), Tokenizer.from_file(f"{folder}/tokenizer.json")

    def alternative(rank: int, score: float, token: int) -> dict[str, Any]:
        """Dynamo's workers give each one's text, so that is none of its frontend's work."""
        return {"rank": rank, "token_id": token, "token": tokenizer.decode([token]), "logprob": score}

    async def generate(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        seed = engine.seed_for(request["stop_conditions"]["max_tokens"], request["sampling_options"]["seed"])
        ids, alternatives = engine.script(seed).ids, request["output_options"].get("logprobs") or 0
        async for position in engine.positions(seed):
            event: dict[str, Any] = {"token_ids": [ids[position]], "log_probs": [logprob(position)]}
            if alternatives > 1:  # it asks for one where the client asks for none
                ranked = enumerate(ranking(ids, position, alternatives), 1)
                event["top_logprobs"] = [[alternative(rank, *pair) for rank, pair in ranked]]
            if position == len(ids) - 1:
                event["finish_reason"] = "stop"
            yield event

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
