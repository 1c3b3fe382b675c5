"""A step of text generation as a function of tensors alone, which any exporter can trace."""

from __future__ import annotations

import torch
from transformers import DynamicCache


class CachedDecoder(torch.nn.Module):
    """Takes new tokens and each layer's past keys and values. Returns the logits and the longer ones."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.network(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))
