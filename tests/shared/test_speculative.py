"""Streams that SGLang sent on a GPU under speculative decoding, played byte for byte through the real command."""

import json

import pytest
from aiohttp import web

from support.engine import Engine
from support.processes import add_up, events_of, scores, serving

FINISHES = {
    "cumulative/standalone-abort-past-stop-token": "stop",
    "cumulative/standalone-stop-string-mid-event": "stop",
    "incremental/eagle3-call-eos": "tool_calls",
    "incremental/ngram-eos": "stop",
    "incremental/standalone-abort-past-eos": "stop",
    "incremental/standalone-abort-past-limit": "length",
    "incremental/standalone-call-eos": "tool_calls",
    "incremental/standalone-resumed-call-abort-past-eos": "tool_calls",
    "incremental/standalone-stop-string-mid-event": "stop",
}


class Playback(Engine):
    """Its scripts are the files of streams. Only the request's ID is changed in them."""

    async def _generate(self, request, body):
        self.requests.append(body)
        path = self.scripts.pop(0)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for line in path.read_bytes().splitlines(keepends=True):
            await response.write(line.replace(request_of(path)["rid"].encode(), body["rid"].encode()))
        return response


def request_of(stream):
    return json.loads(stream.with_suffix(".request.json").read_text())


@pytest.fixture(scope="module")
def recordings(shared):
    return shared / "recordings/speculative"


@pytest.fixture(scope="module")
def playback(families, tmp_path_factory):
    with Playback(families.build("qwen3", tmp_path_factory.mktemp("families"))) as engine:
        yield engine


@pytest.fixture(scope="module")
def front(playback):
    with serving("--backend", playback.url, "--resume-timeout", 60) as server:
        yield server


def test_no_stream_is_left_out(recordings):
    cases = {str(path.relative_to(recordings)) for path in recordings.glob("*/*.tokenkeep.json")}
    assert cases == {f"{name}.tokenkeep.json" for name in FINISHES}


@pytest.mark.parametrize("name", FINISHES)
def test_the_reply_has_the_engines_ids_and_logprobs_up_to_the_outputs_end(recordings, playback, front, name):
    case = json.loads((recordings / f"{name}.tokenkeep.json").read_text())
    streams = sorted(recordings.glob(f"{name}*.sse"))
    playback.play(*streams)
    reply = add_up(front.chat(**case["chat_request"]).text)

    sampled = []
    for stream in streams:
        lists = [event["meta_info"]["output_token_logprobs"] for event in events_of(stream.read_text())]
        for scored in lists[-1:] if name.startswith("cumulative") else lists:
            sampled += [(token, logprob) for logprob, token, _ in scored]
    assert (reply["ids"], reply["last"]["finish_reason"]) == (case["kept_token_ids"], FINISHES[name])
    assert scores(reply["entries"]) == sampled[: len(reply["ids"])]
    assert [each["input_ids"] for each in playback.requests] == [request_of(each)["input_ids"] for each in streams]
