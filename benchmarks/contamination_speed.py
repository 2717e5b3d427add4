"""Measures the throughput, memory and recall of the contamination search (`check --train`) on one core.

EVALCALLBACKS_DATA=... python -m benchmarks.contamination_speed [--megabytes 1000] [--json-lines]

The text is TinyStories and WikiText-2, shuffled and repeated, in a temporary directory. The items are the built-in
ones and 2,000 from HellaSwag. Every tenth is inserted at a random position: unchanged, with different case and spacing,
or with one word replaced. The time is process CPU time, and includes reading the file.
"""

import argparse
import json
import random
import re
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.public_data import get_data_directory
from evalcallbacks import HellaSwagTiny, Probes
from evalcallbacks.audit.contamination.items import get_item_texts, has_min_words, search_training_text
from evalcallbacks.data.documents import END_OF_TEXT, read_documents
from evalcallbacks.data.items import load_choice_items

PERTURBATIONS = (
    str,
    lambda text: text.swapcase().replace(" ", "  "),
    lambda text: re.sub(r"\b[A-Za-z]{3,}\b", "Zelda", text, count=1),
)


def write_corpus(path: Path, data_directory: Path, megabytes: int, inserted: list[str]) -> None:
    rng = random.Random(0)
    articles = (data_directory / "benchmarks/wikitext2_valid.txt").read_text(encoding="utf-8").split("\n \n")
    documents = [*read_documents(data_directory / "tinystories/train.txt"), *articles]
    count = round(megabytes * 1e6 / (sum(len(document.encode()) + 15 for document in documents) / len(documents)))
    insertions = dict(zip(rng.sample(range(count), len(inserted)), inserted, strict=True))
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            if number % len(documents) == 0:
                rng.shuffle(documents)
            text = documents[number % len(documents)] + (f" {insertions[number]}" if number in insertions else "")
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else f"{text}\n{END_OF_TEXT}\n")


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--json-lines", action="store_true")
    arguments = parser.parse_args()
    data_directory = get_data_directory()
    fields = {"context": "ctx", "choices": "endings", "answer": "label"}
    public_items = load_choice_items(data_directory / "benchmarks/hellaswag_val_2000.jsonl", fields=fields)
    texts = list(filter(has_min_words, get_item_texts([*HellaSwagTiny().items, *Probes().items, *public_items])))
    inserted = {index: PERTURBATIONS[index // 10 % 3](texts[index]) for index in range(0, len(texts), 10)}
    peaks = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.jsonl" if arguments.json_lines else "train.txt")
        write_corpus(path, data_directory, arguments.megabytes, list(inserted.values()))
        start = time.process_time()
        results = search_training_text({"all": texts}, path, lambda _: peaks.append(get_peak_megabytes()))
        matches = results["all"].leaked
        seconds = time.process_time() - start
        megabytes = path.stat().st_size / 1e6
    print(f"{len(texts):,} items, {megabytes:,.0f} MB in {seconds:.1f} s of CPU: {megabytes / seconds:.1f} MB/s")
    print(f"peak memory: {peaks[len(peaks) // 10]:.0f} MiB after a tenth of the text, {peaks[-1]:.0f} MiB at its end")
    print(f"inserted and found: {len(matches.keys() & inserted.keys())} of {len(inserted)}")
    print(f"false positives: {len(matches.keys() - inserted.keys())} of {len(texts) - len(inserted):,}")


if __name__ == "__main__":
    main()
