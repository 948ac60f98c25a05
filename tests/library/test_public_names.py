"""What is listed here is promised for good. A name may be added, but never taken away."""

import subprocess
import sys

import tokenkeep
import tokenkeep.testing


def test_the_names():
    assert (
        " ".join(tokenkeep.__all__) == "CallPart Completion Delta Finish Keeper Options Step Text TokenError Vocabulary"
    )
    assert tokenkeep.testing.__all__ == ["Stream"]


def test_the_library_imports_no_frontend_network_or_model():
    heavy = {"tokenkeep_frontend", "asyncio", "socket", "transformers", "torch", "sglang"}
    program = f"import sys, tokenkeep.testing; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
