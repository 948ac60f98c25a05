"""Switching thinking on or off and setting its effort, under whichever variables a template reads."""

from typing import Any, NamedTuple

from .efforts import EFFORT, Efforts
from .samples import SAMPLE_QUESTION, Attempt

SWITCHES = ("enable_thinking", "thinking")
"""The variables in which a request switches thinking on or off."""


class Switch(NamedTuple):
    name: str
    on: Any
    off: Any


_KNOWN = (
    Switch("thinking", True, False),
    Switch("enable_thinking", True, False),
    Switch("thinking_mode", "enabled", "disabled"),
    Switch("thinking_mode", "thinking", "chat"),
    Switch("reasoning_effort", "high", "none"),
    Switch("reasoning_effort", "high", "no_think"),
    Switch("thinking_budget", -1, 0),
    Switch("reasoning", True, False),
)


class Thinking:
    def __init__(self, attempt: Attempt, source: str, defaults: dict[str, Any]) -> None:
        def render(variables: dict[str, Any]) -> str:
            return attempt([SAMPLE_QUESTION.as_chat()], [], add_generation_prompt=True, **variables)

        self._switch: Switch | None = None
        self._has_own_level = False
        for switch in _KNOWN:
            if switch.name not in source:
                continue
            on, off = render({switch.name: switch.on}), render({switch.name: switch.off})
            # A word that is neither in the template's source nor in its output was not understood, and gave the
            # default.
            word = switch.off
            understood = not isinstance(word, str) or f'"{word}"' in source.replace("'", '"') or word in off
            if on and off and on != off and understood:
                self._switch = switch
                # The template's default may be a level of thinking, such as an effort or a budget. Switching thinking
                # on must then leave that level alone.
                self._has_own_level = not isinstance(switch.on, bool) and render(defaults) != off
                break
        self.on = self._switched(dict.fromkeys(SWITCHES, True))
        """The variables that switch thinking on."""
        self._efforts = Efforts(lambda variables: render(self.on | variables), source)

    @property
    def has_efforts(self) -> bool:
        return self._efforts.name is not None

    @property
    def has_switch(self) -> bool:
        return self._switch is not None

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A request's variables, with its thinking settings also under the template's own names."""
        switches_off = self._switch and variables.get(EFFORT) == "none" and not _is_wanted(variables)
        return self._switched(variables if switches_off else self._efforts.translate(variables))

    def _switched(self, variables: dict[str, Any]) -> dict[str, Any]:
        wanted = _is_wanted(variables)
        no_effort = variables.get(EFFORT) == "none"
        if self._switch is None or (wanted is None and not no_effort):
            return variables
        name, on, off = self._switch
        if no_effort and name == EFFORT:  # the template may have another word for it
            variables = {key: value for key, value in variables.items() if key != name}
        if wanted and self._has_own_level:
            return variables
        return {name: on if wanted else off} | variables


def _is_wanted(variables: dict[str, Any]) -> bool | None:
    return next((variables[name] for name in SWITCHES if isinstance(variables.get(name), bool)), None)
