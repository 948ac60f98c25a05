"""Loads a checkpoint, and refuses one that has missing or misshapen tensors."""

from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ...model.model import Model
from .network import Network


class NotLoaded(Exception):
    """The weights could not be loaded. The message says why."""


def load_network(model: Model, path: str | None = None, like: Network | None = None) -> Network:
    """The model's own weights, or those at `path`, which must have the architecture and the shapes of `like`."""
    if path not in (None, model.source) and not Path(path).is_dir():
        raise NotLoaded(f"{path} is not a folder")
    try:
        return _load(path or model.source, model.settings.trust_remote_code, like)
    except Exception as error:  # each file format and each architecture has errors of its own
        raise NotLoaded(str(error) or type(error).__name__) from error


def _load(path: str, trust_remote_code: bool, like: Network | None) -> Network:
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    if like:
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        with torch.device("meta"):  # the wrong model may not fit in memory
            _compare(AutoModelForCausalLM.from_config(config, **options), like.module)
    module, report = AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    # transformers fills missing and mismatched tensors with random numbers, so both are refused here.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, wanted = mismatched[0]
        raise ValueError(f"{name} has the shape {list(found)}, not {list(wanted)}")
    for tensor in chain(module.parameters(), module.buffers()):
        tensor.data = tensor.data.clone()  # it may be mapped to a file that the trainer will overwrite
    return Network(module.eval())


def _compare(new: Any, old: Any) -> None:
    if type(new).__name__ != type(old).__name__:
        raise ValueError(f"the checkpoint is of a {type(new).__name__}, not a {type(old).__name__}")
    found, wanted = _shapes(new), _shapes(old)
    for name in wanted | found:
        if name not in found:
            raise ValueError(f"the checkpoint lacks {name}")
        if name not in wanted:
            raise ValueError(f"the checkpoint has {name}, which the model lacks")
        if found[name] != wanted[name]:
            raise ValueError(f"{name} has the shape {found[name]}, not {wanted[name]}")


def _shapes(module: Any) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
