"""Where SGLang and the peers are installed, and the variables that a child process needs."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_HOME = Path(os.environ.get("TOKENKEEP_LIVE_HOME") or _CACHE / "tokenkeep")
SGLANG, DYNAMO_HOME = _HOME / "sglang-0.5.23", _HOME / "dynamo-1.6.1"
SMG_HOME = _HOME / "smg-1.13"
NO_PEERS = "not run: `benchmarks/install-peers` installs it."


def python_in(home: Path) -> str | None:
    return str(home / "bin" / "python") if (home / ".complete").exists() else None


def variables() -> dict[str, str]:
    """Without any that would move a server off its defaults."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("TOKENKEEP_", "DYN_", "SMG_"))}


def foreign_variables() -> dict[str, str]:
    """For SGLang's environment and the peers', which have neither this checkout nor GPU kernels."""
    path = os.pathsep.join(map(str, (ROOT / "tests/live/no_kernels", ROOT / "postprocess", ROOT / "frontend")))
    return variables() | {"PYTHONPATH": path, "SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"}
