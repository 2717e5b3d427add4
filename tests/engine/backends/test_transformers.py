"""Common transformers architectures with tiny random configs, each compared with its own forward pass."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from evalcallbacks import HellaSwagTiny, LanguageModel
from evalcallbacks.engine.backends.parity import FixedRouting
from evalcallbacks.engine.backends.transformers_adapter import TransformersAdapter, find_adapter
from tests.support.oracle import (
    PAIRS,
    PROMPTS,
    assert_matches_reference,
    compute_reference_scores,
    generate_reference_completion,
    perturb_weights,
)
from tests.support.tiny_models import TEXT, build_seeded, build_tiny_tokenizer

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 352, "hidden_size": 32, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0}
DECODER = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
GEMMA = DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 5.0, "pad_token_id": 1}
CONFIGS = {
    "gpt2": {"n_head": 2, "n_positions": 128},
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 8},
    "gpt_neox": {"intermediate_size": 48, "num_attention_heads": 2},
    "gemma2": GEMMA,
    "gemma3_text": DECODER | {"head_dim": 8, "pad_token_id": 1, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": DECODER,
    "mixtral": DECODER | {"num_local_experts": 4},
    "bloom": {"n_head": 2},
    "mamba": {"state_size": 4},
}


def build_tiny_model(model_type, attention=None, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | CONFIGS[model_type] | settings)
    return perturb_weights(
        build_seeded(transformers.AutoModelForCausalLM.from_config, config, attn_implementation=attention)
    )


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox", "gemma2", "mixtral"])
def test_attention_models_run_natively(model_type):
    assert_matches_reference(build_tiny_model(model_type), "native")


def test_eager_attention_interprets_the_mask_as_sdpa_does():
    assert_matches_reference(build_tiny_model("llama", "eager"), "native")


@pytest.mark.parametrize("model_type", ["bloom", "mamba"])
def test_alibi_and_recurrence_never_get_a_tree_mask(model_type):
    assert_matches_reference(build_tiny_model(model_type), "hooked")


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "mistral"])
def test_inputs_longer_than_a_sliding_window_run_natively(model_type):
    model = build_tiny_model(model_type, sliding_window=8)
    lm = assert_matches_reference(model, "native")
    settings = {"samples": 3, "temperature": 1.0, "max_new_tokens": 12}
    assert lm.generate(PROMPTS, **settings) == LanguageModel(model, build_tiny_tokenizer(), way="plain").generate(
        PROMPTS, **settings
    )
    pairs = [(f"{' '.join(TEXT)} {number}", end) for number in range(200) for end in (" cat.", " dog.")]
    assert lm.score(pairs)[::50] == pytest.approx(compute_reference_scores(model, pairs[::50]), abs=5e-4)
    assert lm.way == "native"


def test_a_window_that_the_model_ignores_is_never_applied():
    assert_matches_reference(build_tiny_model("llama", sliding_window=8), "hooked")


def attend_causally_without_mask(module, query, key, value, attention_mask, scaling=None, **kwargs):
    """Like FlashAttention, it cannot take a 4D mask."""
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


@pytest.mark.parametrize("attention", ["maskless", pytest.param("flex_attention", marks=pytest.mark.slow)])
def test_attention_kernels_without_a_mask_run_natively_and_stay_selected(attention):
    transformers.AttentionInterface.register("maskless", attend_causally_without_mask)
    model = build_tiny_model("llama", attention)
    reference = build_tiny_model("llama")
    assert_matches_reference(model, "native", forward=reference)
    assert model.config._attn_implementation == attention


def test_the_private_attributes_that_the_adapter_uses_exist():
    model = build_tiny_model("llama", "sdpa")
    assert model.config._attn_implementation == "sdpa"
    assert model._supports_sdpa


@pytest.mark.parametrize("model_type", ["jamba", "bamba", "qwen3_next"])
def test_hybrid_recurrent_models_get_no_adapter(model_type):
    """transformers marks them with the private `_is_stateful` or with `layer_types`, depending on its release."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert find_adapter(SimpleNamespace(module=model)) is None


def test_expert_routing_in_bf16_keeps_the_native_backend(monkeypatch):
    model = build_tiny_model("mixtral", num_local_experts=64, num_experts_per_tok=1, num_hidden_layers=4).bfloat16()

    def round_by_batch_shape(_, args, output):
        """Simulate a GPU, which selects its kernel, and so its rounding, by the input shape."""
        signs = 1 - 2 * ((torch.arange(output.shape[-1]) + output.shape[1]) % 2)
        return output * (1 + torch.finfo(torch.bfloat16).eps * signs).to(output.dtype)

    for layer in model.model.layers:
        layer.post_attention_layernorm.register_forward_hook(round_by_batch_shape)

    def get_backend_names():
        lm = LanguageModel(model, build_tiny_tokenizer())
        return {lm.score([(text, " cat"), (text, " dog")]) and lm.way for text in TEXT * 2}

    assert get_backend_names() == {"native"}
    monkeypatch.setattr(
        FixedRouting, "__torch_function__", lambda _, f, types, args, kwargs=None: f(*args, **kwargs or {})
    )
    assert get_backend_names() != {"native"}


def test_fixed_routing_still_rejects_a_wrong_mask():
    model = build_tiny_model("mixtral").bfloat16()
    model.cache_adapter = lambda: SimpleNamespace(longest=None, forward=lambda tokens, *_: model(tokens).logits)
    lm = LanguageModel(model, build_tiny_tokenizer())
    lm.score(PAIRS)
    assert lm.way != "native"


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 8.0},
        {"rope_type": "dynamic", "factor": 4.0},
    ],
    ids=["longrope", "dynamic"],
)
def test_length_dependent_rope_matches_unbatched_scores(rope):
    def build():
        is_dynamic = rope["rope_type"] == "dynamic"
        parameters = rope | {"rope_theta": 100.0} | ({} if is_dynamic else {"original_max_position_embeddings": 16})
        return build_tiny_model("llama", max_position_embeddings=16 if is_dynamic else 128, rope_parameters=parameters)

    def forward_fresh(ids):
        return build()(ids)

    pairs = [*PAIRS[::3], (" ".join(TEXT), " cat"), (TEXT[1], " dog")]
    lm = LanguageModel(model := build(), build_tiny_tokenizer(), max_length=128)
    assert lm.score(pairs) == pytest.approx(compute_reference_scores(model, pairs, forward_fresh), abs=5e-4)
    assert lm.way == "native"
    expected = [[generate_reference_completion(model, prompt, 4, forward_fresh)] for prompt in PROMPTS]
    assert lm.generate(PROMPTS, max_new_tokens=4) == expected


def test_a_wrapper_that_changes_the_logits_is_not_bypassed():
    class HalvedLogitsModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build_tiny_model("llama")

        def forward(self, ids):
            return self.inner(ids).logits / 2

    assert_matches_reference(HalvedLogitsModel(), "hooked")


def test_dynamic_rope_state_is_restored_after_a_long_input():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build_tiny_model("llama", max_position_embeddings=16, rope_parameters=rope)
    ids = torch.arange(16)[None]
    before = model(ids).logits
    LanguageModel(model, build_tiny_tokenizer(), max_length=128).score([(" ".join(TEXT), " cat")])
    assert torch.equal(model(ids).logits, before)


def test_every_eos_id_of_the_generation_config_ends_a_completion():
    model = build_tiny_model("llama")
    tokenizer = build_tiny_tokenizer()
    first = int(model(torch.tensor([tokenizer.encode("It").ids])).logits[0, -1].argmax())
    assert LanguageModel(model, tokenizer).generate(["It"]) != [[""]]
    model.generation_config.eos_token_id = [0, first]
    assert LanguageModel(model, tokenizer).generate(["It"]) == [[""]]


def test_the_truncation_setting_of_a_transformers_tokenizer_is_ignored():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=build_tiny_tokenizer())
    model = build_tiny_model("gpt2")
    lm = LanguageModel(model, tokenizer)
    tokenizer(TEXT[0], truncation=True, max_length=2)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)


@pytest.mark.external
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_a_lora_adapter_is_applied_on_the_native_backend(targets):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)
    assert_matches_reference(
        perturb_weights(build_seeded(get_peft_model, build_tiny_model("llama"), config), seed=1), "native"
    )


@pytest.mark.external
def test_a_learned_prompt_is_not_bypassed():
    from peft import PrefixTuningConfig, get_peft_model

    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    assert_matches_reference(build_seeded(get_peft_model, build_tiny_model("llama"), config), "hooked")


@pytest.mark.external
@pytest.mark.parametrize("config_name", ["PromptTuningConfig", "PromptEncoderConfig"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_virtual_tokens_are_measured_and_count_against_max_length(config_name, model_type):
    import peft

    config = getattr(peft, config_name)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = build_seeded(peft.get_peft_model, build_tiny_model(model_type), config).eval()
    lm = LanguageModel(model, build_tiny_tokenizer())
    expected = compute_reference_scores(model, PAIRS, lambda ids: model(input_ids=ids).logits[:, 4:])
    assert lm.score(PAIRS) == pytest.approx(expected, abs=5e-4)
    assert expected != pytest.approx(compute_reference_scores(build_tiny_model(model_type), PAIRS), abs=0.01)
    assert lm.max_length == 124
    assert lm.score_details([(" ".join(TEXT * 3), " cat")])[0].truncated
    completion = generate_reference_completion(model, TEXT[0], 3, lambda ids: model(input_ids=ids).logits[:, 4:])
    assert lm.generate(TEXT[:1], max_new_tokens=3) == [[completion]]


@pytest.mark.external
def test_litgpt_is_hooked_and_never_samples_padding_ids():
    from litgpt.model import GPT, Config

    config = Config(block_size=128, vocab_size=352, padding_multiple=512, n_layer=2, n_head=2, n_embd=32)
    model = perturb_weights(build_seeded(GPT, config))
    assert model.lm_head.out_features == 512
    assert assert_matches_reference(model, "hooked").max_length == 128


@pytest.mark.external
def test_pythia_amplifies_rounding_error_and_still_runs_natively():
    name = "EleutherAI/pythia-70m"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lm = LanguageModel(model, transformers.AutoTokenizer.from_pretrained(name))
    for item in HellaSwagTiny(limit=24).items:
        lm.score([(item["context"], f" {choice}") for choice in item["choices"]])
    assert lm.way == "native"


@pytest.mark.external
def test_a_pretrained_model_in_bf16_runs_natively_but_not_with_a_wrong_adapter():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def get_backend_names():
        lm = LanguageModel(model, tokenizer)
        return {lm.score([(text[:40], " cat"), (text[:40], " dog")]) and lm.way for text in TEXT}

    assert get_backend_names() == {"native"}
    adapter = TransformersAdapter(model)

    def forward_with_causal_mask(tokens, positions, mask, cache):
        return adapter.forward(tokens, positions, torch.ones_like(mask).tril(), cache)

    model.cache_adapter = lambda: SimpleNamespace(longest=None, forward=forward_with_causal_mask)
    assert "native" not in get_backend_names()
