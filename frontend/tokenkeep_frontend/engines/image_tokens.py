"""How many tokens the engine makes of an image.

That depends on the model's processor and the engine's flags, so the engine is asked, with a prompt of that image alone.
The real prompt is then known in full before it is sent, like any other.
"""

import asyncio

from ..core.cache import Cache
from ..core.messages import Image, ImageSpan
from ..errors import ApiError, TextOnly, bad_request
from ..model.model import Model
from .base import Engine, Fetch, Job, Prompt, Sampling, meta_of

_REMEMBERED_BYTES = 40 << 20  # for some 65,000 images
_ASKED_AT_ONCE = 8
_WORD = "one"


class ImageMeter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.forget()

    def forget(self) -> None:
        self._counts = Cache(_REMEMBERED_BYTES)

    async def measure(self, model: Model, images: list[Image]) -> dict[str, int]:
        """The number of tokens in each image, by `Image.identity`."""
        counts: dict[str, int] = {}
        unknown: dict[str, Image] = {}
        for image, count in zip(images, self._counts.get_all(image.digest for image in images), strict=True):
            if count:
                counts[image.identity] = count
            else:
                unknown.setdefault(image.identity, image)
        if not unknown:
            return counts
        # The probe has a word encoded letter by letter. An engine that encodes the prompt's text again would return
        # fewer tokens for it, and so is found out.
        texts = [*_WORD, *model.vision.markers(images[:1], {})]
        ids = [token for text in texts for token in model.encoder.encode_more(text)]
        at, slots = ids.index(model.vision.pad or 0), asyncio.Semaphore(_ASKED_AT_ONCE)

        async def measure_one(image: Image) -> None:
            async with slots:
                counts[image.identity] = await self._ask(ids, at, image)
            if image.digest:
                self._counts.put(image.digest, counts[image.identity], 0)

        try:
            async with asyncio.TaskGroup() as tasks:
                for image in unknown.values():
                    tasks.create_task(measure_one(image))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return counts

    async def _ask(self, ids: list[int], at: int, image: Image) -> int:
        prompt = Prompt(ids, (ImageSpan(image, at, at + 1),))
        try:
            job = Job(prompt=prompt, sampling=Sampling(max_tokens=0), fetch=Fetch(prompt_ids=True))
            made = (await meta_of(self._engine, job)).get("prompt_ids", [])
        except ApiError as error:
            if error.status != 400 or isinstance(error, TextOnly):
                raise
            raise ApiError(400, error.code, f"{image.where}: {error.message}", image.where) from None
        count = len(made) - len(ids) + 1
        if not made:
            raise bad_request(image.where, "the engine does not return prompt_token_ids: images need a newer SGLang")
        if made == ids:
            raise TextOnly(image.where, "the engine ignores images: it runs this model for text alone")
        if count < 1 or made != ids[:at] + [ids[at]] * count + ids[at + 1 :]:
            problem = "with this model, the engine does more to a prompt than repeat each image's pad token"
            raise bad_request(image.where, f"{problem}, so exact tokens cannot be kept")
        return count
