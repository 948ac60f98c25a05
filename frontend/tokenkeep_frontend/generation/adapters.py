"""Which LoRA adapter a request asks for, in `model` or in `lora_path`."""

from ..engines.base import Adapter
from ..engines.service import Service
from ..errors import ApiError, bad_request
from ..model.model import Model
from .ask import Ask, LoraPath, RawPrompts


def adapters_of(model: Model, ask: Ask) -> list[Adapter | None]:
    """An adapter or None for each prompt, or an empty list. As in SGLang, `model` wins over `lora_path`."""
    prompts = len(ask.source.prompts) if isinstance(ask.source, RawPrompts) else 1
    if ask.model and (name := _after_colon(model, ask.model)):
        return [Adapter(name, "model")] * prompts
    if not ask.lora_path:
        return []
    names = ask.lora_path if isinstance(ask.lora_path, list) else [ask.lora_path] * prompts
    if len(names) != prompts:
        raise bad_request("lora_path", f"this list has {len(names)} values for {prompts} prompts")
    return [Adapter(name, "lora_path") if name else None for name in names]


def name_in_reply(model: Model, adapters: list[Adapter | None]) -> str:
    if adapters and adapters[0] and len(set(adapters)) == 1:
        return f"{model.name}:{adapters[0].name}"
    return model.name


async def full_name(service: Service, model: Model, name: str | None, lora_path: LoraPath) -> str | None:
    """A request's `model`, with an adapter's bare name spelled as `base:adapter`.

    `/v1/models` lists adapters by their bare names, but SGLang would answer such a name with the base model. It would
    do the same for a misspelled name. So on an engine that has adapters, an unknown name is a 404.
    """
    if not name or name in (model.name, model.source) or name.startswith(f"{model.name}:"):
        return name
    if lora_path and ":" not in name:
        return name
    if name in service.base_names:
        return model.name
    adapters = await service.adapters_seen(name)
    if name in adapters:
        return f"{model.name}:{name}"
    if adapters and not lora_path and not _after_colon(model, name):
        served = ", ".join(map(repr, [model.name, *adapters]))
        raise ApiError(404, "model_not_found", f"model: nothing serves {name!r:.200}. The names are {served}", "model")
    return name


def _after_colon(model: Model, name: str) -> str:
    """The adapter's name in `base:adapter`. The base may have colons of its own, as in `s3://bucket/model:adapter`."""
    if name in (model.name, model.source):
        return ""
    for base in model.name, model.source:
        if name.startswith(f"{base}:"):
            return name.removeprefix(f"{base}:").strip()
    return name.partition(":")[2].strip()
