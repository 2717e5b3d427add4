"""A nanoGPT-style character model in a LightningModule. The three lines marked `# added` benchmark it.

python examples/nanogpt.py stories.txt
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from evalcallbacks import BenchmarkCallback, PlateauStopping  # added


class Characters:
    def __init__(self, text):
        self.characters = ["\N{REPLACEMENT CHARACTER}", *sorted(set(text))]
        self.ids = {character: at for at, character in enumerate(self.characters)}

    def encode(self, text):
        return [self.ids.get(character, 0) for character in text]

    def decode(self, ids):
        return "".join(self.characters[at] for at in ids)


class Block(nn.Module):
    def __init__(self, n_embd, n_head=4):
        super().__init__()
        self.n_head = n_head
        self.ln_1, self.ln_2 = nn.LayerNorm(n_embd), nn.LayerNorm(n_embd)
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.mlp = nn.Sequential(nn.Linear(n_embd, 4 * n_embd), nn.GELU(), nn.Linear(4 * n_embd, n_embd))

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(2, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.c_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """As in nanoGPT, it returns logits for the last position alone unless it is given targets."""

    def __init__(self, vocab_size, n_embd, n_layer, block_size):
        super().__init__()
        self.block_size = block_size
        self.wte, self.wpe = nn.Embedding(vocab_size, n_embd), nn.Embedding(block_size, n_embd)
        self.h = nn.Sequential(*(Block(n_embd) for _ in range(n_layer)))
        self.ln_f, self.lm_head = nn.LayerNorm(n_embd), nn.Linear(n_embd, vocab_size, bias=False)

    def forward(self, idx, targets=None):
        x = self.ln_f(self.h(self.wte(idx) + self.wpe(torch.arange(idx.size(1), device=idx.device))))
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class LitGPT(L.LightningModule):
    def __init__(self, vocab_size, n_embd=128, n_layer=4, block_size=256, lr=2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.gpt = GPT(vocab_size, n_embd, n_layer, block_size)

    def training_step(self, batch):
        _, loss = self.gpt(batch[:, :-1], batch[:, 1:])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def batches(text, tokenizer, block_size=256):
    windows = torch.tensor(tokenizer.encode(text)).unfold(0, block_size + 1, block_size // 2)
    return DataLoader(windows, batch_size=8, shuffle=True)


def parser(description, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 text to train on")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    return parser


def main(argv=None):
    args = parser(__doc__, steps=5_000).parse_args(argv)
    L.seed_everything(0)
    text = args.text.read_text(encoding="utf-8")
    tokenizer = Characters(text)
    module = LitGPT(len(tokenizer.characters), args.width, args.layers)
    trainer = L.Trainer(
        max_steps=args.steps,
        callbacks=[
            BenchmarkCallback(tokenizer),  # added
            PlateauStopping(),  # added
        ],
    )
    trainer.fit(module, batches(text, tokenizer))


if __name__ == "__main__":
    main()
