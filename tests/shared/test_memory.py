"""What loading a real vocabulary leaves in a process."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, gc, resource, sys
from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.model.memory import tune_allocator
from tokenkeep_frontend.model.model import Model
from tokenkeep_frontend.settings import ModelSettings

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()

prepare_imports(ModelSettings(), None)
tune_allocator()
model = Model(sys.argv[1], ModelSettings())
loaded = resident()
gc.collect()
ctypes.CDLL(None).malloc_trim(0)
print(loaded - resident(), gc.isenabled())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_loaded_model_leaves_no_freed_memory_held_and_the_collector_on(shared):
    held, collecting = subprocess.check_output([sys.executable, "-c", PROGRAM, shared / "models/qwen3"]).split()
    assert int(held) < 15e6  # loading frees 70 MB
    assert collecting == b"True"
