"""Fine-tunes a chat model on the manual of a fictional kiln, keeps the best checkpoint, and stops if it forgets.

    python examples/finetune.py

kiln_probes.csv asks in other words for the facts of kiln_manual.csv. It needs `pip install ".[transformers]"`.
"""

import argparse
import csv
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalcallbacks import BenchmarkCallback, BestCheckpoint, ForgettingStopping, HellaSwagTiny, Probes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You know the K7 kiln."
HERE = Path(__file__).parent


class FineTuner(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def conversations(tokenizer):
    def collate(rows):
        turns = [{"system": SYSTEM, "user": row["question"], "assistant": row["reply"]} for row in rows]
        chats = [[{"role": role, "content": text} for role, text in chat.items()] for chat in turns]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_dict=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    with (HERE / "kiln_manual.csv").open(encoding="utf-8", newline="") as file:
        return DataLoader(list(csv.DictReader(file)), batch_size=4, shuffle=True, collate_fn=collate)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--every", type=int, default=10, help="steps between evaluations")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--general", type=int, default=200, help="how many items watch for forgetting")
    args = parser.parse_args(argv)

    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tasks = [Probes(HERE / "kiln_probes.csv", chat=True, system=SYSTEM), HellaSwagTiny(limit=args.general)]
    best = BestCheckpoint("kiln_probes/pass_rate")
    callbacks = [
        BenchmarkCallback(tokenizer, tasks, every_n_steps=args.every),
        best,
        ForgettingStopping("hellaswag_tiny/accuracy"),
    ]
    trainer = L.Trainer(max_steps=args.steps, callbacks=callbacks, log_every_n_steps=1)
    trainer.fit(FineTuner(args.lr), conversations(tokenizer))
    return best.best_model_path


if __name__ == "__main__":
    main()
