"""The fields and headers that say how an engine is to cache, queue and route a request, under SGLang's names."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..engines.base import Routing
from ..errors import bad_request

Name = Annotated[str, Meta(max_length=1024)]
Rank = Annotated[int, Meta(ge=0, lt=2**31)]
Port = Annotated[int, Meta(ge=0, lt=2**16)]
Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class RoutingFields(Struct, kw_only=True):
    """A list has one value for each prompt."""

    rid: Name | list[Name] | None = None
    cache_salt: Name | list[Name] | None = None
    extra_key: Name | list[Name] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    session_id: Name | None = None
    routing_key: Name | None = None
    routed_dp_rank: Rank | None = None
    disagg_prefill_dp_rank: Rank | None = None
    bootstrap_host: Name | list[Name] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: Room | list[Room] | None = None

    def routing(self, prompts: int, n: int, headers: Mapping[bytes, bytes]) -> list[Routing]:
        """One for each prompt."""
        fields = {name: getattr(self, name) for name in RoutingFields.__struct_fields__}
        fields["routing_key"] = headers.get(b"x-smg-routing-key", b"").decode("latin-1") or self.routing_key
        if fields["routing_key"] and not (fields["routing_key"].isascii() and fields["routing_key"].isprintable()):
            raise bad_request("routing_key", "this goes into a header, so it must be printable ASCII")
        if rank := headers.get(b"x-data-parallel-rank"):
            if not rank.isdigit() or len(rank) > 9:
                raise bad_request("x-data-parallel-rank", "this header must be a number")
            fields["routed_dp_rank"] = int(rank)
        rooms = len(self.bootstrap_room) if isinstance(self.bootstrap_room, list) else 1
        if self.bootstrap_room is not None and rooms != prompts * n:
            raise bad_request("bootstrap_room", "each choice needs a room of its own")
        for name, value in fields.items():
            if isinstance(value, list) and len(value) != prompts:
                raise bad_request(name, f"this list has {len(value)} values for {prompts} prompts")
        return [Routing(**_for_prompt(fields, index), headers=dict(headers)) for index in range(prompts)]


def _for_prompt(fields: dict[str, Any], index: int) -> dict[str, Any]:
    return {name: value[index] if isinstance(value, list) else value for name, value in fields.items()}
