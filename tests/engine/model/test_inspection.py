from types import SimpleNamespace

import pytest
import torch
from torch import nn

from evalcallbacks import LanguageModel, SetupError
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, compute_reference_logits, compute_reference_scores
from tests.support.tiny_models import build_seeded, build_tiny_tokenizer


class WrapperModule(nn.Module):
    def __init__(self, wrap=None, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)
        if wrap:
            self.forward = lambda ids: wrap(self.gpt(ids))


@pytest.mark.parametrize(
    "wrap", [None, lambda x: (x, None), lambda x: SimpleNamespace(logits=x), lambda x: {"logits": x}, torch.sum]
)
def test_logits_are_found_in_any_output_type_or_in_the_only_child_that_returns_them(wrap):
    model = zoo.build_custom_gpt()
    wrapper_module = WrapperModule(
        wrap, gpt=model, loss=nn.CrossEntropyLoss(), table=nn.Embedding(400, 400).requires_grad_(False)
    )
    assert LanguageModel(wrapper_module, build_tiny_tokenizer()).score(PAIRS) == pytest.approx(
        compute_reference_scores(model, PAIRS), abs=5e-4
    )


def test_a_child_that_omits_trainable_parameters_is_rejected():
    wrapper_module = WrapperModule(
        gpt=zoo.build_custom_gpt().requires_grad_(False), soft_prompt=nn.Embedding(4, zoo.WIDTH)
    )
    with pytest.raises(SetupError, match=r"soft_prompt\.weight.*model='gpt'"):
        LanguageModel(wrapper_module, build_tiny_tokenizer())


def test_the_adapter_of_a_child_is_not_used_if_the_wrapper_has_parameters():
    """The offset is below the tolerance of the parity check in bf16."""
    wrapper_module = WrapperModule(lambda logits: logits + wrapper_module.offset, gpt=zoo.build_native_gpt())
    wrapper_module.offset = nn.Parameter(torch.linspace(0, 0.01, 352))
    with torch.autocast("cpu", torch.bfloat16):
        assert LanguageModel(wrapper_module, build_tiny_tokenizer()).way == "hooked"


def test_the_error_lists_all_children_that_return_logits():
    with pytest.raises(SetupError, match="student, teacher"):
        LanguageModel(
            WrapperModule(student=zoo.build_custom_gpt(), teacher=zoo.build_custom_gpt()), build_tiny_tokenizer()
        )


def test_hidden_states_are_not_accepted_as_logits():
    trunk = nn.Sequential(nn.Embedding(400, 384), nn.LayerNorm(384))
    with pytest.raises(SetupError, match="must map token ids"):
        LanguageModel(WrapperModule(trunk=trunk, head=nn.Linear(384, 400)), build_tiny_tokenizer())


def test_the_position_table_limits_max_length_without_a_config():
    model = zoo.build_custom_gpt(block_size=40)
    del model.block_size
    assert LanguageModel(model, build_tiny_tokenizer()).max_length == 40
    with pytest.raises(SetupError, match="only 40 positions"):
        LanguageModel(model, build_tiny_tokenizer(), max_length=41)


def test_a_single_embedding_layer_is_a_valid_model():
    model = build_seeded(nn.Embedding, 352, 352)
    assert LanguageModel(model, build_tiny_tokenizer()).score(PAIRS) == pytest.approx(
        compute_reference_scores(model, PAIRS), abs=5e-4
    )


def test_logits_are_normalized_across_tiles_with_masked_tokens():
    model = zoo.build_custom_gpt(vocab=3500)
    tokenizer = build_tiny_tokenizer()
    model.head.bias = nn.Parameter(torch.zeros(3500).index_fill(0, torch.arange(1024, 2048), -torch.inf))
    lm = LanguageModel(model, tokenizer)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
    assert lm.way == "hooked"
    model.head.bias.data[tokenizer.encode(" the").ids] = 50
    assert int(compute_reference_logits(model, [5, 6])[-1].argmax()) == tokenizer.encode(" the").ids[0]
    assert [score.greedy for score in lm.score_details([("It", " the the"), ("It", " the cat")])] == [True, False]


def test_empty_requests_return_empty_results():
    lm = LanguageModel(zoo.build_custom_gpt(), build_tiny_tokenizer())
    assert (lm.score([]), lm.generate([]), lm.way) == ([], [], "hooked")


def test_unresolvable_annotations_do_not_break_signature_inspection():
    class Annotated(nn.Module):
        def __init__(self):
            super().__init__()
            self.block_size = 128
            self.inner = zoo.build_custom_gpt()

        def forward(self, ids: TokenIds):  # noqa: F821
            return 2 * self.inner(ids)

    class CharacterTokenizer:
        def encode(self, text: Text):  # noqa: F821
            return list(text.encode())

        def decode(self, ids: TokenIds):  # noqa: F821
            return bytes(ids).decode(errors="replace")

    model = Annotated().eval()
    expected = model(torch.tensor([[ord("a")]]))[0, 0].log_softmax(0)[ord("b")].item()
    assert LanguageModel(model, CharacterTokenizer()).score([("a", "b")]) == pytest.approx([expected], rel=1e-4)
