"""What we add to every dialect's reply, and to a dataset's rows."""

from typing import Any

from tokenkeep import Finish


def tokenkeep_object(finish: Finish) -> dict[str, Any]:
    spans = {} if finish.spans is None else {"spans": finish.spans}
    return {**spans, "stop": finish.stop, "weight_versions": finish.weight_versions, "warnings": finish.warnings}


def tokenkeep_field(finish: Finish, *, asked: bool) -> dict[str, Any]:
    """Warnings come even unasked."""
    if asked:
        return {"tokenkeep": tokenkeep_object(finish)}
    return {"tokenkeep": {"warnings": finish.warnings}} if finish.warnings else {}
