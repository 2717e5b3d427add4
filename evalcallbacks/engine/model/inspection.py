"""Detects the module that returns logits, its forward signature, its vocabulary size and its context length."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evalcallbacks.engine.model.distributed import PeerFailure
from evalcallbacks.engine.model.torch_compat import COMPILED_MODULE_ATTRIBUTE, FLAT_PARAMETER_NAME
from evalcallbacks.errors import SetupError
from evalcallbacks.utils.introspection import get_int_attribute, get_parameter_names

#: Maps token ids to logits. It also receives the first two sizes of the logits, since nanoGPT needs such targets.
ModelCall = Callable[[Tensor, tuple[int, ...]], Tensor]
RunForward = Callable[[Callable[[], Tensor]], Tensor]

_WRAPPED = {"OptimizedModule": COMPILED_MODULE_ATTRIBUTE, "DistributedDataParallel": "module", "DataParallel": "module"}
_CONFIG_ATTRIBUTES = ("config", "cfg", "args", "hparams")
_LENGTH_ATTRIBUTES = (
    *("max_seq_length", "max_position_embeddings", "n_positions", "block_size", "sequence_len", "max_seq_len"),
    *("context_length", "context_len", "context_size", "n_ctx", "seq_len", "max_len"),
)
#: The embedding table may have up to this many more rows than the logits have columns.
_MAX_EMBEDDING_PADDING = 128


@dataclass(frozen=True)
class ModelSpec:
    """The properties of a language model that a probe forward pass reveals."""

    module: nn.Module
    call: ModelCall
    vocab_size: int  #: The number of columns of the logits.
    input_vocab_size: int
    hidden_size: int
    config_max_length: int | None
    position_count: int | None  #: The size of the learned position table, if there is one.
    virtual_token_count: int  #: The number of learned embeddings that precede the input, as in prompt tuning.
    parameter_owners: frozenset[nn.Module]  #: The modules that run in a forward pass and have direct parameters.
    #: Beyond this length, the rotary frequencies depend on the longest sequence in the batch.
    max_batched_length: int | None
    has_dynamic_rope: bool  #: Whether those frequencies also persist from one forward pass to the next.


def inspect_model(root: nn.Module, tokens: Tensor, run_forward: RunForward) -> ModelSpec:
    """Return the spec of `root`, or of its only child that returns logits. `tokens` is a small batch of zeros."""
    reasons: list[str] = []
    specs = dict(_find_specs(root, "", tokens, run_forward, reasons))
    if len(specs) > 1:
        raise SetupError(f"Several modules return logits: {', '.join(specs)}. Select one with `model`.")
    if not specs:
        raise SetupError(
            f"{type(root).__name__} must map token ids [batch, length] to logits [batch, length, vocabulary], or have "
            f"one child that does, but {reasons[0]}. Define such a `forward`, or select the module with `model`."
        )
    ((name, spec),) = specs.items()
    included = {id(parameter) for parameter in spec.module.parameters()}
    omitted = [
        key
        for key, parameter in root.named_parameters()
        # FSDP registers the weights of a module's children on the module itself, as one flat parameter.
        if parameter.requires_grad and id(parameter) not in included and not key.endswith(FLAT_PARAMETER_NAME)
    ]
    if name and omitted:
        raise SetupError(
            f"{type(root).__name__} does not map token ids to logits ({reasons[0]}). Its child {name!r} does, but "
            f"omits the trainable parameter {omitted[0]!r}. Define a `forward` that uses it or, if it does not affect "
            f"the logits, set model={name!r}."
        )
    return spec


def get_config_eos_ids(model: nn.Module) -> list[int]:
    """Return the EOS token ids in the generation config of a transformers model."""
    configs = (vars(module)["generation_config"] for module in model.modules() if "generation_config" in vars(module))
    eos_ids = getattr(next(configs, None), "eos_token_id", None)
    return [] if eos_ids is None else [eos_ids] if isinstance(eos_ids, int) else list(eos_ids)


def _find_specs(
    module: nn.Module, name: str, tokens: Tensor, run_forward: RunForward, reasons: list[str]
) -> Iterator[tuple[str, ModelSpec]]:
    while type(module).__name__ in _WRAPPED:
        module = module.get_submodule(_WRAPPED[type(module).__name__])
    for call in _build_calls(module):
        try:
            yield name, _probe_module(module, call, tokens, run_forward, is_child=bool(name))
            return
        except PeerFailure:
            raise
        except Exception as error:
            reasons.append(str(error) if isinstance(error, _NoLogitsError) else f"it raised {error!r}")
    for child_name, child in module.named_children():
        if not isinstance(child, nn.Embedding) and any(isinstance(part, nn.Embedding) for part in child.modules()):
            yield from _find_specs(child, f"{name}.{child_name}".lstrip("."), tokens, run_forward, reasons)


class _NoLogitsError(Exception):
    """The output of a module is not logits."""


def _build_calls(module: nn.Module) -> Iterator[ModelCall]:
    parameters = get_parameter_names(module.forward)
    options = {"use_cache": False} if "use_cache" in parameters else {}
    yield lambda tokens, _: _extract_logits(module(tokens, **options))
    for targets in (name for name in ("targets", "target", "labels", "y") if name in parameters):
        yield lambda tokens, shape, name=targets: _extract_logits(module(tokens, **{name: tokens.new_zeros(shape)}))  # type: ignore[misc]
    yield lambda tokens, _: _extract_logits(module(input_ids=tokens))


def _extract_logits(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    for part in logits if isinstance(logits, tuple | list) else [logits]:
        if isinstance(part, Tensor) and part.ndim == 3 and part.is_floating_point():
            return part
    shape = f" of shape {list(output.shape)}" if isinstance(output, Tensor) else ""
    raise _NoLogitsError(f"it returned a {type(output).__name__}{shape}")


def _probe_module(
    module: nn.Module, call: ModelCall, tokens: Tensor, run_forward: RunForward, is_child: bool
) -> ModelSpec:
    consumers = [module]  # The modules that receive the token ids.
    length = tokens.shape[1]
    called: set[nn.Module] = set()
    #: The size of each embedding table that was indexed with consecutive ids, and those ids.
    ranges: list[tuple[int, range]] = []

    def record_input(inner: nn.Module, args: tuple[Any, ...]) -> None:
        called.add(inner)
        ids = args[0] if args else None
        if not isinstance(ids, Tensor) or ids.is_floating_point() or not ids.numel():
            return
        if ids.numel() == tokens.numel() and not ids.any():
            consumers.append(inner)
        if isinstance(inner, nn.Embedding):
            distinct = set(ids.flatten().tolist())
            id_range = range(min(distinct), max(distinct) + 1)
            if ids.numel() in (len(distinct), len(tokens) * len(distinct)) and len(id_range) == len(distinct):
                ranges.append((inner.num_embeddings, id_range))

    with ExitStack() as hooks:
        for inner in get_hookable_modules(module):
            hooks.enter_context(inner.register_forward_pre_hook(record_input))
        logits = run_forward(partial(call, tokens, tuple(tokens.shape)))
    if len(logits) != len(tokens) or logits.shape[1] < length:
        raise _NoLogitsError(f"for ids of shape {list(tokens.shape)} it returned shape {list(logits.shape)}")
    vocab_size = logits.shape[2]
    extra_count = logits.shape[1] - length
    if extra_count:
        call = partial(_drop_virtual_tokens, call, extra_count)
    embedding = next((consumer for consumer in consumers if isinstance(consumer, nn.Embedding)), None)
    rows, hidden_size = (vocab_size, 512) if embedding is None else (embedding.num_embeddings, embedding.embedding_dim)
    if is_child and (not 0 <= rows - vocab_size < _MAX_EMBEDDING_PADDING or vocab_size == hidden_size != rows):
        raise _NoLogitsError("it returned hidden states")
    # Prefix tuning passes its tokens as a cache, so only PEFT's config shows them.
    peft_counts = (
        get_int_attribute(getattr(inner, "active_peft_config", None), "num_virtual_tokens")
        for inner in (*consumers, *called)
    )
    virtual_count = extra_count or next(filter(None, peft_counts), 0)
    configs = [
        config
        for consumer in consumers
        for config in (consumer, *(getattr(consumer, name, None) for name in _CONFIG_ATTRIBUTES))
    ]
    config_length = next(filter(None, map(_get_config_length, configs)), None)
    table_sizes = [
        size - ids.stop + length for size, ids in ranges if len(ids) == length + extra_count and size > ids.stop
    ]
    rope_limits = dict(limit for config in configs for limit in _find_rope_limits(config))
    return ModelSpec(
        module,
        call,
        vocab_size,
        input_vocab_size=min(vocab_size, rows),
        hidden_size=hidden_size,
        config_max_length=config_length and config_length - virtual_count,
        position_count=min(table_sizes, default=None),
        virtual_token_count=virtual_count,
        parameter_owners=frozenset(inner for inner in called if list(inner.parameters(recurse=False))),
        max_batched_length=min(rope_limits.values()) - virtual_count if rope_limits else None,
        has_dynamic_rope="dynamic" in rope_limits,
    )


def _drop_virtual_tokens(call: ModelCall, count: int, tokens: Tensor, shape: tuple[int, ...]) -> Tensor:
    return call(tokens, shape)[:, count:]


def _find_rope_limits(config: Any) -> Iterator[tuple[str, int]]:
    """Yield each length-dependent RoPE type of a transformers config, with the length where it starts to scale."""
    parameters = getattr(getattr(config, "text_config", config), "rope_parameters", None)
    if not isinstance(parameters, Mapping):
        return
    for settings in (parameters, *(value for value in parameters.values() if isinstance(value, Mapping))):
        if settings.get("rope_type") == "longrope":
            yield "longrope", settings["original_max_position_embeddings"]
        elif settings.get("rope_type") == "dynamic":
            yield "dynamic", getattr(config, "text_config", config).max_position_embeddings


def _get_config_length(config: Any) -> int | None:
    if isinstance(config, Mapping):
        return next((config[name] for name in _LENGTH_ATTRIBUTES if type(config.get(name)) is int), None)
    return get_int_attribute(config, *_LENGTH_ATTRIBUTES)


def get_hookable_modules(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that accept hooks, which excludes TorchScript modules."""
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
