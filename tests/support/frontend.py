"""The frontend in this process: bodies go in, and prompts, requests to the engine and replies come out.

Only this file knows how the frontend reads a request and makes its prompt, so a change there stops here.
"""

import asyncio
import json
import socket
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import uvicorn
import uvloop
from msgspec.json import encode
from msgspec.structs import replace

from tokenkeep import Step
from tokenkeep_frontend.api import dialect as dialects
from tokenkeep_frontend.api import resent
from tokenkeep_frontend.api import tokenizer as tokenizer_routes
from tokenkeep_frontend.api.chat.reply import ChatReply
from tokenkeep_frontend.api.dialects import DIALECTS
from tokenkeep_frontend.api.streaming import EventStream
from tokenkeep_frontend.core import cancellation as cancelling
from tokenkeep_frontend.core.cache import NO_CACHE
from tokenkeep_frontend.core.conversation import Conversation, Prefix
from tokenkeep_frontend.core.messages import from_chat
from tokenkeep_frontend.engines.base import Prompt
from tokenkeep_frontend.engines.recorded import RecordedEngine
from tokenkeep_frontend.engines.service import Service
from tokenkeep_frontend.engines.sglang.info import ServerInfo
from tokenkeep_frontend.engines.sglang.request import request_for
from tokenkeep_frontend.errors import ApiError, CommandError
from tokenkeep_frontend.files import parse_saved, read_text
from tokenkeep_frontend.generation.generation import Generation
from tokenkeep_frontend.generation.plan import Plan
from tokenkeep_frontend.generation.planning import make_plan
from tokenkeep_frontend.model.model import Model as Loaded
from tokenkeep_frontend.pacing.pieces import pieces_of
from tokenkeep_frontend.prompt import prefix_check, template
from tokenkeep_frontend.recordings.captures import read_capture
from tokenkeep_frontend.recordings.replay import play
from tokenkeep_frontend.server.app import App
from tokenkeep_frontend.server.protocol import protocol_with_timeout
from tokenkeep_frontend.server.sources import Live
from tokenkeep_frontend.settings import EngineSettings, ModelSettings, ServerSettings

from .engine import StepsEngine
from .processes import LOOPBACK

__all__ = ["ApiError", "CommandError"]  # a refusal has `status`, `code`, `param` and `message`

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


def load(folder, **flags):
    """`flags` are those of `serve`, as in `max_model_len=100`."""
    return Model(Loaded(str(folder), ModelSettings(**flags)))


def meet(engine, **flags):
    """The model of a scripted engine, as `serve --backend` finds it. Its `warnings` are the banner's."""

    async def start():
        service = Service.open(ModelSettings(**flags), EngineSettings(backend=engine.url))
        try:
            assert await service.start() is None
        finally:
            await service.close()
        model = Model(service.model)
        model.warnings = service.warnings
        return model

    return asyncio.run(start())


class Model:
    """Where a method takes a route and a body's fields, the route is chat's unless it is given."""

    def __init__(self, loaded):
        self._loaded = loaded
        self.source, self.warnings = loaded.source, loaded.warnings
        self.tokenizer = loaded.tokenizer  # transformers' own
        self.vocabulary, self.options = loaded.vocabulary, loaded.options  # the library's
        self.encoder_name = loaded.encoder.name
        self.image_tokens = 1
        """What the engine makes of every image."""

    def encode(self, text, *, add_special_tokens=False):
        return self._loaded.encoder.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids):
        return self.vocabulary.join(ids).decode(errors="replace")

    def tokenize(self, /, **body):
        """The reply of `/tokenize`. Unlike chat, it takes tools whose format is not known."""
        source = tokenizer_routes.read_for_tokenizing(encode(body), self._loaded.cache)
        return _as_sent(tokenizer_routes.tokenize(self._loaded, self._measured(source)))

    def count(self, route, /, **body):
        """The reply of the route that counts this one's tokens."""
        ask = DIALECTS[route].read_for_counting(encode(body), self._loaded.cache)
        with _in_clients_names(ask):
            return _as_sent(tokenizer_routes.count_tokens(DIALECTS[route], self._loaded, self._measured(ask.source)))

    def prompt(self, route=CHAT, /, **body):
        return self.jobs(route, **body)[0].prompt.ids

    def prompt_of_bytes(self, route, data):
        return self._plan(self._read(route, data)).prompts[0].ids

    def prompt_in_episode(self, turn, ids, /, **body):
        """Chat's prompt, if the episode has these IDs through the assistant's message at index `turn`."""
        conversation = self._measured(self._read(CHAT, body).ask.source)
        return self._loaded.prompts.build(replace(conversation, prefix=Prefix(ids, turn))).ids

    def jobs(self, route=CHAT, /, *, headers=None, **body):
        """What an `Engine` is given, for each choice."""
        plan = self._plan(self._read(route, body, headers))
        return [plan.job(choice) for choice in plan.choices]

    def sent(self, route=CHAT, /, **body):
        """The body of the first choice's request to `/generate`, without the ID, which is random."""
        request = request_for(self.jobs(route, **body)[0], ServerInfo(), None)
        return {name: value for name, value in json.loads(b"".join(request.body())).items() if name != "rid"}

    def answer(self, route, body, engine):
        """The pieces of the reply, as they are written. `engine` is an `Engine`, or the steps of each choice."""
        request = self._read(route, body)
        return _answer(request, Generation(self._plan(request)), engine)

    def choice(self, ids, finish="stop", /, **body):
        """The first choice of chat's reply, if the engine samples these IDs."""
        return json.loads(b"".join(self.answer(CHAT, body, [Step(ids, finish=finish)])))["choices"][0]

    def generation(self, /, *, resumes=False, **body):
        """For tests of what runs a chat's choices. One that `resumes` does so at once, however often."""
        return Generation(self._plan(self._read(CHAT, body)), _AtOnce if resumes else None)

    def replay(self, path):
        """What `tokenkeep replay --model` prints for a capture of `/generate`."""
        request, plan, recording = read_capture(parse_saved(read_text(path), path), self._loaded, {}, stream=False)
        return json.loads(play(plan, RecordedEngine(recording), request.reply, DIALECTS[CHAT].conventions)[0])

    def as_its_template_wants(self, message):
        return self._loaded.template.needs.spelling.of(from_chat(message, "messages"))

    @contextmanager
    def renderings(self, before=lambda: None):
        """Yields a list, which gets the number of messages each time that the template is about to run."""
        renderer, counts = self._loaded.template.renderer, []

        def render(messages, *others, real=renderer.render):
            counts.append(len(messages))
            before()
            return real(messages, *others)

        with patch.object(renderer, "render", render):
            yield counts

    @contextmanager
    def encodings(self):
        """Yields a list, which gets the length of each text that is encoded."""
        encoder, lengths = self._loaded.encoder, []

        def encode_packed(text, real=encoder.encode_packed, **options):
            lengths.append(len(text))
            return real(text, **options)

        with patch.object(encoder, "encode_packed", encode_packed):
            yield lengths

    @contextmanager
    def scanning(self):
        """Yields a list, which gets the length of each body that is decoded. Short bodies count as long ones."""
        lengths = []

        def decode_request(data, *others, real=dialects.decode_request):
            lengths.append(len(data))
            return real(data, *others)

        with patch.object(dialects, "decode_request", decode_request), patch.object(resent, "_BLOCK", 256):
            yield lengths

    def rendering_by_transformers(self):
        """A context without our own quicker way to run the template."""
        assert self._loaded.template.renderer.quick
        return patch.object(self._loaded.template.renderer, "quick", None)

    def _read(self, route, body, headers=None):
        return _read(route, body, headers, self._loaded.cache)

    def _measured(self, source):
        if not isinstance(source, Conversation):
            return source
        return replace(source, image_tokens={image.identity: self.image_tokens for image in source.images})

    def _plan(self, request):
        ask = replace(request.ask, source=self._measured(request.ask.source))
        with _in_clients_names(ask):
            return make_plan(self._loaded, ask, plan_id="0" * 32, created=1)


def answer_as_scripted(stream, route, body, engine):
    """A reply that resumes, and its turns. The library's `Stream` stands in for a model: it has the tokens and formats."""
    request = _read(route, body)
    known = {"options": stream.options, "vocabulary": stream.vocabulary, "model": "m", "id": "0", "created": 1}
    generation = Generation(Plan(ask=request.ask, prompts=[Prompt([0])], **known), _AtOnce)
    return b"".join(_answer(request, generation, engine)), generation.turns


@contextmanager
def client_that_leaves():
    """Yields a function, which makes the request that is being worked on an abandoned one."""
    token = cancelling.abandoned.set(gone := threading.Event())
    try:
        yield gone.set
    finally:
        cancelling.abandoned.reset(token)


@contextmanager
def searches():
    """Yields a list, which gets the length of each search that a prompt's checks make for the words of a message."""
    lengths = []

    class Searched(str):
        def find(self, wanted, start=0, end=sys.maxsize):
            found = super().find(wanted, start, end)
            lengths.append((found if found >= 0 else min(end, len(self))) - start)
            return found

    def first_missing(messages, text, *others, real=template.first_missing):
        return real(messages, Searched(text), *others)

    with patch.object(template, "first_missing", first_missing), patch.object(prefix_check, "_normal", Searched):
        yield lengths


def without_chat_fragments():
    """A context in which chat's chunks come from the general encoder."""
    return patch.object(ChatReply, "chunks", ChatReply._any_chunk)


@contextmanager
def in_small_slices():
    """Even short arrays are encoded late, a few values at a time."""
    with patch("tokenkeep_frontend.pacing.slices.SLICE", 6), patch("tokenkeep_frontend.pacing.pieces._SHORT", 0):
        yield


@contextmanager
def in_this_process(engine, store, *, resume_timeout=60, **flags):
    """The server of `serve --episodes`, on a thread. Yields the trainer's client, and the model."""
    started, stopped = Future(), Future()

    async def serve(listener):
        service = Service.open(
            ModelSettings(**flags), EngineSettings(backend=engine.url, resume_timeout=resume_timeout)
        )
        await service.start()
        app = App(Live(service), ServerSettings(episodes=str(store), trainer_key="t"), None)
        config = uvicorn.Config(app, http=protocol_with_timeout(60), ws="none", lifespan="off", log_config=None)
        started.set_result(Model(service.model))
        await _PromptServer(config, stopped).serve([listener])
        await app.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = thread.submit(uvloop.run, serve(listener))
        try:
            model = next(as_completed([started, serving])).result()
            with httpx.Client(base_url=url, headers={"authorization": "Bearer t"}, timeout=300, **LOOPBACK) as http:
                yield http, model
        finally:
            stopped.set_result(None)
        serving.result()


class _PromptServer(uvicorn.Server):
    """Uvicorn's own sleeps for up to a fifth of a second when it stops, and the tests stop hundreds."""

    def __init__(self, config, stopped):
        super().__init__(config)
        self._stopped = stopped

    async def main_loop(self):
        await asyncio.wrap_future(self._stopped)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        await asyncio.gather(*self.server_state.tasks)


def _as_sent(value):
    return json.loads(encode(value))


def _read(route, body, headers=None, cache=NO_CACHE):
    return DIALECTS[route].read_bytes(body if isinstance(body, bytes) else encode(body), headers or {}, cache)


@contextmanager
def _in_clients_names(ask):
    try:
        yield
    except ApiError as error:
        raise error.renamed(ask.names) from None


def _answer(request, generation, engine):
    output, reply = _SlowClient(), request.reply(generation)
    stream = EventStream(reply, len(generation.choices), output) if generation.plan.ask.stream else None
    turns = asyncio.run(generation.run(StepsEngine(engine) if isinstance(engine, list) else engine, stream))
    output.write(stream.ending(turns) if stream else reply.whole(turns))
    return [piece for data in output for piece in pieces_of(data)]


class _SlowClient(list):
    """What is long is encoded only at the very end."""

    def write(self, data):
        self.append(data)
        return True

    async def drain(self):
        pass


class _AtOnce:
    async def __call__(self, error):
        pass
