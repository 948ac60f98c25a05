"""Forward passes, and which shortcuts an architecture allows without changing its logits."""

import inspect
from copy import copy
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

BATCHED = {
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoehybrid", "llama", "mistral"),
    *("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
}
"""The model types for which a test shows that padding changes no logits. Some others count padding as positions."""

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        parameters = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")
        self._can_skip_logits = "logits_to_keep" in parameters
        with torch.inference_mode():
            logits, cache = self.read([0], None, 1)
        if logits.isnan().any():
            raise ValueError("the weights give logits that are not numbers")
        self.reads_in_chunks = _has_only_keys_and_values(cache) and not _rope_depends_on_length(module)
        """If false, a prompt is read in one pass, as `generate` of transformers does."""
        is_known = type(module).__module__.startswith("transformers.") and module.config.model_type in BATCHED
        self.batches = self.reads_in_chunks and is_known

    def read(self, ids: list[int], cache: Any, rows: int) -> tuple[Any, Any]:
        """The logits after each of the last `rows` tokens, and the new cache, which is None if the model keeps none."""
        options = {self._cache_name: cache}
        if self._can_skip_logits:
            options["logits_to_keep"] = rows
        output = self.module(torch.tensor([ids]), use_cache=True, **options)
        return output.logits[0, -rows:], getattr(output, self._cache_name, None)

    def read_together(self, tokens: list[int], caches: list[Any]) -> Any:
        """The logits after one more token for each cache. If this fails, the caches are as they were."""
        lengths = torch.tensor([cache.get_seq_length() for cache in caches])[:, None]
        longest = int(lengths.max())
        layers = [_PaddedLayer(rows) for rows in zip(*(cache.layers for cache in caches), strict=True)]
        output = self.module(
            torch.tensor(tokens)[:, None],
            attention_mask=torch.arange(longest + 1) >= longest - lengths,
            position_ids=lengths,
            use_cache=True,
            **{self._cache_name: Cache(layers=layers)},
        )
        for row, cache in enumerate(caches):
            cache.layers = [layer.rows[row] for layer in layers]
        return output.logits

    def prefix_of(self, cache: Any, length: int) -> Any:
        """A new cache of the first tokens, or None if a sliding window has dropped them."""
        if any(layer.keys.shape[2] < layer.get_seq_length() for layer in cache.layers):
            return None
        prefix = DynamicCache(config=self.module.config)
        for index, layer in enumerate(cache.layers):
            prefix.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)
        return prefix


class _PaddedLayer(DynamicLayer):  # type: ignore[misc]
    """Shows one layer of several caches as a batch, padded on the left. It lasts for one pass."""

    def __init__(self, rows: tuple[Any, ...]) -> None:
        super().__init__()
        self.rows = [copy(row) for row in rows]  # an update replaces a layer's tensors, and never writes to them
        self._longest = max(self.rows, key=lambda row: row.get_seq_length())
        self.is_sliding = self._longest.is_sliding

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        pairs = [row.update(keys[at, None], values[at, None]) for at, row in enumerate(self.rows)]
        return _padded([keys for keys, _ in pairs]), _padded([values for _, values in pairs])

    def get_seq_length(self) -> Any:
        return self._longest.get_seq_length()

    def get_mask_sizes(self, query_length: int) -> Any:
        return self._longest.get_mask_sizes(query_length)


def _padded(rows: list[Any]) -> Any:
    """Stack rows of the shape (1, heads, tokens, size) into one batch, padded on the left."""
    _, heads, _, size = rows[0].shape
    batch = rows[0].new_zeros(len(rows), heads, max(row.shape[2] for row in rows), size)
    for at, row in enumerate(rows):
        batch[at, :, -row.shape[2] :] = row[0]
    return batch


def _has_only_keys_and_values(cache: Any) -> bool:
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in plain and layer.is_initialized for layer in cache.layers)


def _rope_depends_on_length(module: Any) -> bool:
    """Dynamic RoPE and LongRoPE choose their frequencies by a pass's last position, so chunks would change logits."""
    kinds = str([getattr(part, "rope_type", "") for part in module.modules()])  # each is a name, or a dict of names
    return "dynamic" in kinds or "longrope" in kinds
