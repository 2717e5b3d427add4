"""The `CacheAdapter` for transformers models. This is the only module that uses private attributes of transformers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalcallbacks.engine.backends.kv_cache import CacheAdapter, KeyValueCache, to_additive_mask
from evalcallbacks.engine.model.inspection import ModelSpec
from evalcallbacks.utils.introspection import get_int_attribute, get_parameter_names, has_base_class_named
from evalcallbacks.utils.overrides import override_attribute

#: These classes share Llama's formula. Gemma's and OLMo's differ.
_RMS_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")}
_CACHE_ARGUMENTS = ("past_key_values", "cache")  # The name differs between releases.
#: The layer types that a mask fully describes, with the config field that holds the size of their window.
_WINDOW_FIELDS = {
    "full_attention": None,
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


def find_adapter(spec: ModelSpec) -> CacheAdapter | None:
    """Return the model's own adapter or that for transformers. Never bypass the parameters of a wrapper module.

    In half precision, the parity check could miss the small effect of such parameters, for example a soft prompt's.
    """
    for module in spec.module.modules():
        has_adapter = hasattr(type(module), "cache_adapter") or "cache_adapter" in vars(module)
        if not has_adapter and not has_base_class_named(module, "PreTrainedModel"):
            continue
        owner: Any = module
        if module is not spec.module and (
            spec.virtual_token_count or not spec.parameter_owners <= set(module.modules())
        ):
            return None
        if has_adapter:
            adapter: CacheAdapter = owner.cache_adapter()
            return adapter
        return TransformersAdapter(module) if _supports_tree_mask(module) else None
    return None


class TransformersAdapter(CacheAdapter):
    """Passes the mask, positions and cache to a transformers causal language model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = config = model.config.get_text_config()
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in _get_argument_names(model))
        self._fused_layers = dict(_find_fused_layers(model))
        layer_types = getattr(config, "layer_types", None)
        if not layer_types and (window := get_int_attribute(config, "sliding_window")):
            if hasattr(type(config), "sliding_window"):
                layer_types = ["sliding_attention"]
            else:
                self.longest = window  # The model may ignore a key that its config class does not declare.
        self._window_sizes = {
            layer_type: get_int_attribute(config, _WINDOW_FIELDS[layer_type] or "")
            for layer_type in layer_types or ["full_attention"]
        }

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor, cache: KeyValueCache | None) -> Tensor:
        # Eager attention and SDPA interpret only an additive mask identically.
        masks = {
            layer_type: to_additive_mask(_apply_window(mask, positions, layer_type, size), self._model.dtype)
            for layer_type, size in self._window_sizes.items()
        }
        attention_mask = masks if len(masks) > 1 else next(iter(masks.values()))
        caching = {self._cache_argument: cache, "use_cache": cache is not None}
        with self._use_masked_attention(), ExitStack() as overrides:
            for layer, forward in self._fused_layers.items():
                overrides.enter_context(override_attribute(layer, "forward", forward))
            logits: Tensor = self._model(tokens, attention_mask=attention_mask, position_ids=positions, **caching)[0]
        return logits

    @contextmanager
    def _use_masked_attention(self) -> Iterator[None]:
        """FlashAttention ignores a tree mask, and FlexAttention would compile for each shape."""
        config = self._config
        original = config._attn_implementation
        if original not in ("eager", "sdpa"):
            supports_sdpa = self._model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
            config._attn_implementation = "sdpa" if supports_sdpa else "eager"
        try:
            yield
        finally:
            if config._attn_implementation != original:
                config._attn_implementation = original


def _find_fused_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Yield the unpatched layers that run seven or eight elementwise operators, with single-operator equivalents."""
    for module in model.modules():
        layer_type = type(module)
        if layer_type.__module__.startswith("transformers.") and "forward" not in vars(module):
            if layer_type.__name__ == "NewGELUActivation":
                yield module, partial(F.gelu, approximate="tanh")
            elif layer_type.__name__ in _RMS_NORMS:
                yield module, partial(_apply_rms_norm, module)


def _apply_rms_norm(layer: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != layer.weight.dtype or type(layer.weight) not in (Tensor, nn.Parameter):
        normalized: Tensor = type(layer).forward(layer, hidden)
        return normalized
    return F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)


def _apply_window(mask: Tensor, positions: Tensor, layer_type: str, window_size: int | None) -> Tensor:
    """Hide the keys outside each query's window. A query's visible keys are its sequence, in order."""
    if not window_size or mask.shape[-1] <= window_size:
        return mask
    query_positions = positions[:, None, :, None]
    if layer_type == "chunked_attention":
        first_positions = query_positions - query_positions % window_size
    else:
        first_positions = query_positions - window_size + 1
    return mask & (mask.cumsum(-1, dtype=torch.int32) > first_positions)


def _get_argument_names(model: nn.Module) -> set[str]:
    return get_parameter_names(type(model).forward)


def _supports_tree_mask(model: Any) -> bool:
    """ALiBi, GPT-Neo's local attention and recurrent layers use a token's index in the row, not its position."""
    config = model.config.get_text_config()
    arguments = _get_argument_names(model)
    return (
        {"attention_mask", "position_ids"} <= arguments
        and not arguments.isdisjoint(_CACHE_ARGUMENTS)
        and not getattr(config, "alibi", False)
        and not getattr(config, "window_size", None)
        and not getattr(model, "_is_stateful", False)  # Recent releases set `layer_types` instead.
        and set(getattr(config, "layer_types", None) or ()) <= _WINDOW_FIELDS.keys()
    )
