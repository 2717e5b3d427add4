"""Small tokenizers of each family, and a model that has memorized a few texts."""

import io
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from evalcallbacks import Probes, evaluate
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

EOS = "<|endoftext|>"
#: GPT-2's pre-tokenizer lets these tokens join a line break with the indentation that follows it.
INDENT_MERGES = [("Ċ", "Ġ"), ("ĊĠ", "Ġ"), ("ĊĠĠ", "Ġ"), ("Ċ", "ĉ"), ("Ċ", "Ċ"), ("ĊĊ", "Ġ")]


def build_byte_level_tokenizer(merges=(), special_tokens=(), split_pattern=None):
    tokens = [EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_pattern is None)
    split = [] if split_pattern is None else [pre_tokenizers.Split(Regex(split_pattern), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS, *special_tokens])
    return tokenizer


def build_byte_fallback_tokenizer():
    """Return a tokenizer like Llama 2's, whose pieces are single letters."""
    special_tokens = ["</s>", "<unk>", "<s>", "<sep>"]
    tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁", *string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def train_sentencepiece(**options):
    import sentencepiece

    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on a mat"] * 8),
        model_writer=model_file,
        model_type="char",
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())


class OpaqueTokenizer:
    """Hides the decoder, as the tokenizer classes of litgpt and nanochat do."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, ids, skip_special_tokens=True):
        return self.tokenizer.decode(ids, skip_special_tokens)


def build_wrapper(tokenizer):
    wrapper = TokenizerWrapper(tokenizer)
    wrapper.bind_to_model(512, [])
    return wrapper


def add_chat_template(tokenizer, chat_template):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)


class MemorizingModel(torch.nn.Module):
    """Continues each prefix of the tokenized `texts`, with equal probability where they differ, and else emits id 0."""

    block_size = 512

    def __init__(self, tokenizer, texts):
        super().__init__()
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self.vocab_size = backend.get_vocab_size()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.next_ids = {}
        for encoding in backend.encode_batch(texts):
            for length in range(1, len(encoding.ids)):
                self.next_ids.setdefault(tuple(encoding.ids[:length]), []).append(encoding.ids[length])

    def forward(self, ids):
        logits = torch.zeros(*ids.shape, self.vocab_size)
        for row, sequence in enumerate(ids.tolist()):
            for position in range(len(sequence)):
                logits[row, position, self.next_ids.get(tuple(sequence[: position + 1]), [0])] = 40.0
        return logits


def run_task(task, tokenizer, texts):
    """Return the result of `task` for a model that has memorized `texts`."""
    return evaluate(MemorizingModel(tokenizer, texts), tokenizer, [task], way="plain")[task.name]


def run_probe(item, completion, tokenizer=None, **options):
    """Return the result for a model that continues the prompt of `item` with `completion`."""
    task = Probes([item], **{"max_new_tokens": 80} | options)
    return run_task(task, tokenizer or build_byte_level_tokenizer(), [item["prompt"] + completion])
