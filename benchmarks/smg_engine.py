"""The scripted engine as a gRPC worker of SMG's, in SMG's environment: `... PORT GRPC_PORT MODEL_FOLDER`."""

import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop
from smg_grpc_proto import sglang_scheduler_pb2 as messages
from smg_grpc_proto import sglang_scheduler_pb2_grpc as service

from .engine import Engine
from .workloads import CONTEXT, logprob, ranking


class _Scheduler(service.SglangSchedulerServicer):  # type: ignore[misc]
    def __init__(self, engine: Engine, folder: str) -> None:
        self._engine = engine
        self._folder = folder

    async def Generate(self, request: Any, _context: Any) -> AsyncIterator[Any]:
        seed = self._engine.seed_for(request.sampling_params.max_new_tokens)
        ids, prompt_tokens = self._engine.script(seed).ids, len(request.tokenized.input_ids)
        async for position in self._engine.positions(seed):
            if request.stream:
                chunk: dict[str, Any] = {
                    "token_ids": [ids[position]],
                    "prompt_tokens": prompt_tokens,
                    "completion_tokens": position + 1,
                }
                if request.return_logprob:
                    chunk["output_logprobs"] = _logprobs(ids, position, request.top_logprobs_num)
                yield messages.GenerateResponse(request_id=request.request_id, chunk=chunk)
        complete = messages.GenerateComplete(
            output_ids=ids,
            finish_reason="stop",
            matched_token_id=ids[-1],
            prompt_tokens=prompt_tokens,
            completion_tokens=len(ids),
        )
        yield messages.GenerateResponse(request_id=request.request_id, complete=complete)

    async def HealthCheck(self, _request: Any, _context: Any) -> Any:
        return messages.HealthCheckResponse(healthy=True)

    async def Abort(self, _request: Any, _context: Any) -> Any:
        return messages.AbortResponse(success=True)

    async def GetModelInfo(self, _request: Any, _context: Any) -> Any:
        return messages.GetModelInfoResponse(
            model_path=self._folder,
            tokenizer_path=self._folder,
            served_model_name="scripted",
            is_generation=True,
            max_context_length=CONTEXT,
            max_req_input_len=CONTEXT,
        )

    async def GetServerInfo(self, _request: Any, _context: Any) -> Any:
        return messages.GetServerInfoResponse(server_type="grpc")

    async def GetLoads(self, _request: Any, _context: Any) -> Any:
        return messages.GetLoadsResponse()


def _logprobs(ids: list[int], position: int, alternatives: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"token_logprobs": [logprob(position)], "token_ids": [ids[position]]}
    if alternatives:
        values, token_ids = zip(*ranking(ids, position, alternatives), strict=True)
        fields["top_logprobs"] = [{"values": values, "token_ids": token_ids}]
    return fields


async def _main(port: int, grpc_port: int, folder: str) -> None:
    engine, server = Engine(), grpc.aio.server()
    service.add_SglangSchedulerServicer_to_server(_Scheduler(engine, folder), server)
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await server.start()
    await engine.listen(port)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
