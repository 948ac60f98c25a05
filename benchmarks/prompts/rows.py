"""What is measured, and what each row may cost."""

from dataclasses import dataclass

CPU = "Requests: ms of CPU for each"
WAIT = "Requests: ms until the whole reply has come"
TOKENS = "Requests: tokens in the prompt"
MEMORY = "Requests: MB resident"

OURS, EPISODE, PLAIN = "tokenkeep", "tokenkeep, in an episode", "tokenkeep, a plain turn"
USED, FULL = "After these requests", "After 20 million new tokens"

# The models. Those in TEMPLATES, and SLOW, need a flag.
QWEN3, SLOW, TIKTOKEN = "qwen3", "slow", "tiktoken"
TEMPLATES = GEMMA, DEEPSEEK, VISION = "gemma4", "deepseek-v3.2", "qwen3.5"


@dataclass(frozen=True)
class Row:
    title: str
    limit: float
    """Times the cheapest peer's CPU, or that of our own plain turn if the row has a `plain_model`."""
    episode_limit: float | None = None
    model: str = QWEN3
    plain_model: str | None = None
    dialect: str = "chat"
    calls: int = 100
    strict_tools: int = 0
    images: int = 0


CHAT = Row("One more turn: chat", 0.5, 0.7)
SHORT = Row("A short request", 1)
DOCUMENT = Row("A first request: one text", 1)
HISTORY = Row("A first request: 100 calls", 1)
ROWS = {
    "chat": CHAT,
    "responses": Row("One more turn: Responses", 0.5, 0.7, dialect="responses"),
    "messages": Row("One more turn: Messages", 0.5, 0.7, dialect="messages"),
    "strict": Row("One more turn: 40 strict tools", 0.5, 0.7, strict_tools=40),
    "many": Row("One more turn: 500 short turns", 0.3, calls=500),
    "short": SHORT,
    "document": DOCUMENT,
    "history": HISTORY,
    "gemma": Row("One more turn: Gemma 4", 0.5, model=GEMMA),
    "deepseek": Row("One more turn: DeepSeek V3.2", 0.5, model=DEEPSEEK),
    "slow": Row("One more turn: a tokenizer that fastokens does not fit", 1, model=SLOW),
    "tiktoken": Row("One more turn: a tokenizer class", 2, model=TIKTOKEN, plain_model=QWEN3),
    "images": Row("One more turn: ten images", 2, model=VISION, plain_model=VISION, images=10),
}
