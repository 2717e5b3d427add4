"""Times loading items in each format. Run it on an idle machine.

python -m benchmarks.item_loading [--items 100000]
"""

import argparse
import csv
import gzip
import json
import tempfile
import time
from pathlib import Path

from evalcallbacks import HellaSwagTiny, MultipleChoice, Probes


def write_files(directory: Path, count: int) -> list[tuple[type, Path]]:
    def repeat_items(task):
        return [task.items[n % len(task.items)] | {"id": str(n), "group": str(n // 4)} for n in range(count)]

    items = repeat_items(HellaSwagTiny())
    lines = "".join(json.dumps(item) + "\n" for item in items)
    (directory / "choices.jsonl").write_text(lines)
    (directory / "choices.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    (directory / "choices.json").write_text(json.dumps(items))
    blocks = ("- " + "  ".join(f"{key}: {json.dumps(value)}\n" for key, value in item.items()) for item in items)
    (directory / "choices.yaml").write_text("".join(blocks))
    with (directory / "choices.csv").open("w", newline="") as file:
        rows = ([i["id"], i["group"], i["type"], i["context"], *i["choices"], "ABCD"[i["answer"]]] for i in items)
        csv.writer(file).writerows([["id", "group", "type", "context", *"ABCD", "answer"], *rows])
    (directory / "probes.jsonl").write_text("".join(json.dumps(item) + "\n" for item in repeat_items(Probes())))
    return [(Probes if path.stem == "probes" else MultipleChoice, path) for path in sorted(directory.iterdir())]


def measure_cpu_seconds(work, *args) -> float:
    start = time.process_time()
    work(*args)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    count = parser.parse_args().items
    with tempfile.TemporaryDirectory() as directory:
        for build, path in write_files(Path(directory), count):
            print(f"{path.name:18} {count:,} items in {measure_cpu_seconds(build, path):.2f} s of CPU")


if __name__ == "__main__":
    main()
