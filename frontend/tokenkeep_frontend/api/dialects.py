"""The dialects that are served, by route."""

from .chat import CHAT
from .completions import COMPLETIONS
from .messages import MESSAGES
from .responses import RESPONSES

DIALECTS = {dialect.route: dialect for dialect in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
