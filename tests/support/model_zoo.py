"""Small custom models, each with a property that could break a fast backend."""

import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from evalcallbacks.tinylm.model import GPT
from tests.support.oracle import perturb_weights
from tests.support.tiny_models import CustomGPT, build_seeded

WIDTH = 32


def build_custom_gpt(**options):
    return perturb_weights(build_seeded(CustomGPT, **options))


def build_native_gpt(vocab=352, block_size=128):
    return perturb_weights(build_seeded(GPT, vocab, WIDTH, 2, 2, block_size))


def build_gpt_with_mlp(build):
    """Return a custom GPT whose first MLP is a freshly initialized `build()`."""
    model = build_custom_gpt()
    model.blocks[0].mlp = build_seeded(build)
    return model.eval()


class Backbone(CustomGPT):
    def hidden(self, x):
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class NanoGPTLike(Backbone):
    """Returns logits for the last position only, unless it receives targets."""

    def forward(self, idx, targets=None):
        x = self.hidden(self.tokens(idx))
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class NanochatLike(Backbone):
    """Mixes in the previous token, crops a padded head, soft-caps the logits, and given targets returns the loss."""

    def __init__(self):
        super().__init__(vocab=384)
        self.config = SimpleNamespace(sequence_len=128)
        self.smear = nn.Linear(8, 1)

    def forward(self, idx, targets=None):
        assert idx.shape[1] > 1
        x = self.tokens(idx)
        x = torch.cat([x[:, :1], x[:, 1:] + self.smear(x[:, 1:, :8]).sigmoid() * x[:, :-1]], dim=1)
        logits = 3 * torch.tanh(self.head(self.hidden(x))[..., :352].float() / 3)
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class FunctionalHead(Backbone):
    def forward(self, ids):
        return self.hidden(self.tokens(ids)) @ self.tokens.weight.T / 8


class CopyHead(Backbone):
    """Its logits depend on the input ids after the last layer."""

    def forward(self, ids):
        return self.head(self.hidden(self.tokens(ids))).scatter_add(2, ids[..., None], torch.ones(*ids.shape, 1))


class TimeFirstEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(352, WIDTH)
        self.head = nn.Linear(WIDTH, 352)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 64)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.embedding(ids.T), mask).transpose(0, 1))


class NonCausalEncoder(TimeFirstEncoder):
    """Relies on its training step to pass the causal mask."""

    def forward(self, ids, mask=None):
        return self.head(self.layer(self.embedding(ids.T), mask).transpose(0, 1))


class AlwaysOnDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


class ManualAttention(nn.Module):
    """Scales its queries in place, and flattens them with `view`."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        queries = self.query(x).mul_(0.5).view(-1, WIDTH).view_as(x)
        future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        return (queries @ self.key(x).mT).masked_fill(future, -math.inf).softmax(-1) @ self.value(x)


class Mixer(nn.Module):
    """Has the interface of an MLP. Subclasses define `mix`."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.mix(self.up(x)))


class Convolution(Mixer):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3)

    def mix(self, x):
        return self.convolution(F.pad(x.mT, (2, 0))).mT


class TokenShift(Mixer):
    def mix(self, x):
        return x + F.pad(x, (0, 0, 1, -1))


class Recurrence(Mixer):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def mix(self, x):
        return self.cell(x)[0]


class LongRangeShift(Mixer):
    """Shifts by more positions than a short input has."""

    def mix(self, x):
        return x + F.pad(x, (0, 0, 48, 0))[:, : x.shape[1]]


class LearnedPositions(Mixer):
    """Is position-wise while its table is zero."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(128, WIDTH))

    def mix(self, x):
        return x + self.table[: x.shape[1]]


class CapacityLimitedExperts(Mixer):
    """Each of two experts takes tokens from the whole batch until it is full."""

    def mix(self, x):
        first = (x[..., 0] > 0).flatten()
        queue_index = torch.where(first, first.cumsum(0), (~first).cumsum(0))
        return x * (queue_index <= math.ceil(0.4 * len(first))).view(*x.shape[:2], 1)
