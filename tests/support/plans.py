"""Plans and replies in this process, with no server."""

import asyncio

from tokenkeep_frontend.api.chat import CHAT
from tokenkeep_frontend.api.streaming import EventStream
from tokenkeep_frontend.pacing.pieces import pieces_of
from tokenkeep_frontend.turns.generation import Generation
from tokenkeep_frontend.turns.planning import make_plan


def chat_plan(model, /, **body):
    return make_plan(model, CHAT.parse(body).ask())


class StepsEngine:
    """Pushes the same steps for every choice, and takes its time to stop."""

    def __init__(self, steps, *, short_cut=False):
        self.steps, self.short_cut = steps, short_cut

    async def generate(self, job, sink):
        try:
            for step in self.steps:
                if self.short_cut and len(step.ids) == 1 and not step.finish:
                    sink.push_token(step.ids[0], step.logprobs[0] if step.logprobs else None)
                else:
                    sink.push(step)
                if sink.finished:
                    return
                await asyncio.sleep(0)
        finally:
            await asyncio.sleep(0.001)


class Pieces(list):
    """An output that encodes what is long only at the very end, as if the client were slow."""

    def write(self, data):
        self.append(data)
        return True

    async def drain(self):
        pass


def answer(model, dialect, body, steps, *, short_cut=False):
    """The pieces of the reply to a request, if the engine sends these steps."""
    request, output = dialect.parse(body), Pieces()
    generation = Generation(make_plan(model, request.ask(), plan_id="0" * 32, created=1))
    reply = request.reply(generation)
    stream = EventStream(reply, len(generation.choices), output) if body.get("stream") else None
    turns = asyncio.run(generation.run(StepsEngine(steps, short_cut=short_cut), stream))
    output.write(stream.ending(turns) if stream else reply.whole(turns))
    return [piece for data in output for piece in pieces_of(data)]
