"""Lets SGLang import `sgl_kernel`, its GPU kernels, where they are not installed. On the CPU it calls none."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.util import spec_from_loader


class EmptyKernels(MetaPathFinder, Loader):
    def find_spec(self, fullname, path=None, target=None):
        package, _, inner = fullname.partition(".")
        # When `scalar_type` is missing, SGLang uses a version of its own.
        wanted = package == "sgl_kernel" and inner != "scalar_type"
        return spec_from_loader(fullname, self, is_package=True) if wanted else None

    def exec_module(self, module):
        def kernel_named(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def kernel(*_args, **_kwargs):
                raise RuntimeError(f"SGLang called the GPU kernel {module.__name__}.{name}")

            return kernel

        module.__getattr__ = kernel_named


sys.meta_path.append(EmptyKernels())
