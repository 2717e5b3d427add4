import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from evalcallbacks import LanguageModel, SetupError
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, PROMPTS, compute_reference_logits, compute_reference_scores
from tests.support.tiny_models import EOS_TOKEN, TEXT, build_tiny_tokenizer


class CharacterTokenizer:
    alphabet = "".join(sorted(set("".join(TEXT) + "!S")))

    def encode(self, text):
        return [self.alphabet.index(character) for character in text]

    def decode(self, ids):
        return "".join(self.alphabet[index] for index in ids)


class TiktokenLike:
    n_vocab = 352
    eot_token = 0

    def encode(self, text, *, allowed_special=frozenset()):
        if EOS_TOKEN in text and allowed_special != "all":
            raise ValueError("disallowed special token")
        return build_tiny_tokenizer().encode(text).ids

    def decode(self, tokens):
        return build_tiny_tokenizer().decode(tokens)


def build_word_tokenizer():
    """Return a Metaspace tokenizer that adds BOS and EOS tokens to every text."""
    names = ["<unk>", "<s>", "</s>", "▁the", "▁cat", "▁sat"]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def wrap_tokenizer(tokenizer, bos=None):
    wrapper = TokenizerWrapper(tokenizer, bos)
    wrapper.bind_to_model(352, [])
    return wrapper


def test_every_form_of_a_tokenizer_gives_the_same_scores_and_fingerprint(tmp_path):
    model = zoo.build_custom_gpt()
    truncating = build_tiny_tokenizer()
    truncating.enable_truncation(3)
    truncating.enable_padding(length=50)
    truncating.save(str(tmp_path / "tokenizer.json"))
    lms = [LanguageModel(model, form) for form in (truncating, tmp_path / "tokenizer.json", TiktokenLike())]
    for lm in lms:
        assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
        assert lm.tokenizer.eos_token_ids == [0]
    assert truncating.truncation["max_length"] == 3
    assert len({lm.tokenizer.fingerprint for lm in lms}) == 1
    assert wrap_tokenizer(build_word_tokenizer()).fingerprint != lms[0].tokenizer.fingerprint


def test_bos_is_added_once_and_eos_is_omitted():
    pairs = [("the cat", " sat"), ("<s>the cat", " sat"), ("", "cat")]
    assert list(wrap_tokenizer(build_word_tokenizer()).encode_pairs(pairs)) == [
        ([1, 3, 4, 5], 3),
        ([1, 3, 4, 5], 3),
        ([1, 4], 1),
    ]
    assert list(wrap_tokenizer(build_word_tokenizer(), bos=False).encode_pairs(pairs[::2])) == [
        ([3, 4, 5], 2),
        ([1, 4], 1),
    ]


def test_special_tokens_that_a_generic_tokenizer_adds_are_removed():
    class Wrapped:
        encode = staticmethod(build_word_tokenizer().encode)
        decode = staticmethod(build_word_tokenizer().decode)

    assert list(wrap_tokenizer(Wrapped()).encode_pairs([("the cat", " sat")])) == [([1, 3, 4, 5], 3)]


def test_bos_is_added_only_on_request_or_for_an_empty_context():
    ids = build_tiny_tokenizer().encode("It").ids
    assert list(wrap_tokenizer(build_tiny_tokenizer()).encode_prompts(["It", ""])) == [ids, [0]]
    assert list(wrap_tokenizer(build_tiny_tokenizer(), bos=True).encode_prompts(["It"])) == [[0, *ids]]
    with pytest.raises(SetupError, match="no such token"):
        TokenizerWrapper(CharacterTokenizer(), bos=True)


def test_a_token_that_spans_context_and_continuation_is_scored():
    lm = LanguageModel(zoo.build_custom_gpt(), build_tiny_tokenizer())
    spanning, aligned, empty = lm.score([("It was th", "e"), ("It was", " the"), ("It", "")])
    assert spanning == aligned < empty == 0


def test_new_text_keeps_its_leading_space_and_its_characters():
    assert wrap_tokenizer(build_word_tokenizer()).decode_after([[1, 3]], [[4, 5]]) == [" cat sat"]
    prompt, new = (build_tiny_tokenizer().encode(text).ids for text in ("내 친구", "와 놀았다"))
    assert wrap_tokenizer(build_tiny_tokenizer()).decode_after([prompt], [new]) == ["와 놀았다"]


def test_ids_that_have_no_text_are_never_sampled():
    texts = LanguageModel(zoo.build_custom_gpt(), CharacterTokenizer()).generate(
        PROMPTS, temperature=5.0, max_new_tokens=10
    )
    assert [len(text) for (text,) in texts] == [10] * len(PROMPTS)


def test_the_error_quotes_text_that_cannot_be_encoded():
    with pytest.raises(SetupError, match="cannot encode 'the café'"):
        LanguageModel(zoo.build_custom_gpt(), CharacterTokenizer()).score([("the cat", "."), ("the café", ".")])


def test_a_tokenizer_larger_than_the_model_vocabulary_is_rejected():
    with pytest.raises(SetupError, match=r"352 tokens.*only 100"):
        LanguageModel(zoo.build_custom_gpt(vocab=100), build_tiny_tokenizer())
    with pytest.raises(SetupError, match=r"returns id \d+ for 'yy'.*only 12"):
        LanguageModel(zoo.build_custom_gpt(vocab=12), CharacterTokenizer()).generate(["yy"])


def test_a_long_context_is_left_truncated_and_a_long_continuation_is_fully_scored():
    model = zoo.build_custom_gpt(block_size=16)
    tokenizer = build_tiny_tokenizer()
    truncated, untruncated, long = LanguageModel(model, tokenizer).score_details(
        [(TEXT[0], " the"), ("It", " the"), ("It", TEXT[0])]
    )
    ids = tokenizer.encode(TEXT[0] + " the").ids
    assert truncated.logprob == pytest.approx(
        compute_reference_logits(model, ids[-17:-1])[-1].log_softmax(0)[ids[-1]].item(), abs=1e-4
    )
    assert (truncated.truncated, untruncated.truncated, long.truncated) == (True, False, True)
    torch.nn.init.zeros_(model.head.weight)
    assert LanguageModel(model, tokenizer).score([("It", TEXT[0])]) == pytest.approx([-long.tokens * 5.863631])
