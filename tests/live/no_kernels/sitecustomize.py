"""Lets SGLang import `sgl_kernel`, its kernels, where they are not installed. On the CPU it calls only one."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.util import spec_from_loader

from patches import patcher


def define_seeded_noise():
    """From 1.0, a request with a seed is sampled with this kernel's noise. Ours repeats too, with other numbers."""
    import torch

    def noise(seeds, positions, columns):
        keys = zip(seeds.tolist(), positions.tolist(), strict=True)
        generators = [torch.Generator().manual_seed(hash(key)) for key in keys]
        return torch.stack([torch.randint(2**32, columns.shape, generator=each) for each in generators])

    schema = "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor"
    torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", noise, mutates_args=(), schema=schema)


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
        if module.__name__ == "sgl_kernel":
            define_seeded_noise()


sys.meta_path.append(EmptyKernels())
sys.meta_path.insert(0, patcher)
