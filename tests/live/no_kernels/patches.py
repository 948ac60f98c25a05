"""Parts of SGLang that assume a GPU where they need none. Each is replaced as soon as its module is loaded."""

import importlib.util
import sys
from importlib.abc import MetaPathFinder
from types import SimpleNamespace


class Patcher(MetaPathFinder):
    def __init__(self):
        self._waiting = {}

    def on(self, *module_names):
        """Registers a function that is given each of these modules."""
        return lambda patch: self._waiting.update(dict.fromkeys(module_names, patch))

    def find_spec(self, fullname, path=None, target=None):
        patch = self._waiting.pop(fullname, None)
        spec = patch and importlib.util.find_spec(fullname)  # the other finders' turn, now that we wait no more
        if not spec:
            return None
        self._waiting[fullname] = patch  # the caller may only be asking whether the module exists
        load = spec.loader.exec_module

        def load_and_patch(module):
            self._waiting.pop(fullname, None)
            load(module)
            patch(module)

        spec.loader.exec_module = load_and_patch
        return spec


patcher = Patcher()


@patcher.on("sglang.srt.mem_cache.pool_host.common")
def keep_experts_in_ordinary_memory(module):
    module._cuda_host_register = lambda *_, **__: None


@patcher.on("torch")
def let_models_name_absent_kernels(torch):
    """Qwen-VL's processor imports models that look up CPU kernels as they load. Others test whether a kernel exists."""
    namespace = type(torch.ops.sgl_kernel)
    find = namespace.__getattr__

    def find_or_none(self, name):
        caller = sys._getframe(1)
        is_loading_model = caller.f_code.co_name == "<module>" and ".models." in caller.f_globals["__name__"]
        return None if is_loading_model and self.name == "sgl_kernel" else find(self, name)

    namespace.__getattr__ = find_or_none


@patcher.on("sglang.srt.lora.layers", "sglang.srt.lora.backend.torch_backend")
def keep_adapters_in_ordinary_memory(module):
    def unpinned(make):
        return lambda *arguments, **options: make(*arguments, **options | {"pin_memory": False})

    torch = module.torch
    torch.Tensor.pin_memory = lambda tensor: tensor
    module.torch = SimpleNamespace(**vars(torch) | {"tensor": unpinned(torch.tensor), "zeros": unpinned(torch.zeros)})
