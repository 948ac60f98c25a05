"""How many tokens the engine makes of an image.

That depends on the model's processor and the engine's flags, so the engine is asked, with a prompt of that image alone.
The real prompt is then known in full before it is sent, like any other.
"""

import asyncio
from collections import OrderedDict

from ..errors import ApiError, bad_request
from ..model.images import ImageSpan, PlacedImage
from ..model.model import Model
from ..prompt.images import markers_for, vision_for
from .asking import meta_of
from .base import Engine, Fetch, Job, Prompt, Sampling

_REMEMBERED = 1 << 16  # about 12 MB
_ASKED_AT_ONCE = 8
_WORD = "one"


class ImageMeter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._counts: OrderedDict[str, int] = OrderedDict()
        """By digest, the least recently used first."""

    def forget(self) -> None:
        self._counts.clear()

    async def measure(self, model: Model, images: list[PlacedImage]) -> None:
        """Sets each image's `tokens`."""
        pad = vision_for(model, images[0]).pad
        alike: dict[str, list[PlacedImage]] = {}
        for each in images:
            digest = each.image.digest
            if digest and digest in self._counts:
                self._counts.move_to_end(digest)
                each.image.tokens = self._counts[digest]
            else:
                alike.setdefault(digest or each.image.url, []).append(each)
        if not alike:
            return
        # A word letter by letter comes back as fewer tokens from an engine that encodes the prompt's text again.
        texts = [*_WORD, *markers_for(model, images[:1], {})]
        ids = [token for text in texts for token in model.encoder.encode_more(text)]
        slots = asyncio.Semaphore(_ASKED_AT_ONCE)

        async def measure_one(copies: list[PlacedImage]) -> None:
            async with slots:
                count = await self._ask(ids, ids.index(pad), copies[0])
            for each in copies:
                each.image.tokens = count
            self._remember(copies[0].image.digest, count)

        try:
            async with asyncio.TaskGroup() as tasks:
                for copies in alike.values():
                    tasks.create_task(measure_one(copies))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _ask(self, ids: list[int], at: int, placed: PlacedImage) -> int:
        prompt = Prompt(ids, (ImageSpan(placed.image, at, at + 1),))
        try:
            job = Job(prompt=prompt, sampling=Sampling(max_tokens=0), fetch=Fetch(prompt_ids=True))
            made = (await meta_of(self._engine, job)).get("prompt_ids", [])
        except ApiError as error:
            if error.status != 400:
                raise
            raise ApiError(400, error.code, f"{placed.param}: {error.message}", placed.param) from None
        count = len(made) - len(ids) + 1
        if not made:
            raise bad_request(placed.param, "the engine does not return prompt_token_ids: images need a newer SGLang")
        if made == ids:
            raise bad_request(placed.param, "the engine ignores images: it runs this model for text alone")
        if count < 1 or made != ids[:at] + [ids[at]] * count + ids[at + 1 :]:
            problem = "with this model, the engine does more to a prompt than repeat each image's pad token"
            raise bad_request(placed.param, f"{problem}, so exact tokens cannot be kept")
        return count

    def _remember(self, digest: str | None, count: int) -> None:
        if digest:
            self._counts[digest] = count
        if len(self._counts) > _REMEMBERED:
            self._counts.popitem(last=False)
