"""Times `evalcallbacks report` and `compare` on a large run, and the page's latency in Chromium.

    python -m benchmarks.report_speed [EVALUATIONS] [ITEMS]

The runs are simulated. The baseline is the time that orjson takes to parse the run's files.
"""

import gc
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson

from evalcallbacks.schema import Metric, Record, Result
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.store.run_store import RunStore

METRICS = [
    Metric("accuracy", chance=0.25, bounds=(0.0, 1.0)),
    Metric("correct_prob", bounds=(0.0, 1.0)),
    Metric("bits_per_byte", higher_is_better=False, weight="bytes"),
]
TYPES = 10
rng = np.random.default_rng(0)
WORDS = np.array(["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 8))) for _ in range(3000)])


def sample_sentences(count, words):
    return [" ".join(row) for row in WORDS[rng.zipf(1.2, (count, words)) % len(WORDS)].tolist()]


def store_run(directory, kind, evaluation_count, item_count):
    store = RunStore(directory / "evaluations" / kind)
    difficulty = rng.random(item_count)
    pool = sample_sentences(3 * item_count, 16)
    answer_fields = {"choices": sample_sentences(4, 6), "answer": 0} if kind == "choices" else {"expected": ["yes"]}
    questions = [{"prompt": prompt, **answer_fields} for prompt in sample_sentences(item_count, 20)]
    for step in range(0, 100 * evaluation_count, 100):
        correct = difficulty + rng.normal(0, 0.05, item_count) < 0.75 - 0.5 * np.exp(-step / 1000)
        columns = np.array([correct, rng.random(item_count), 1 + rng.random(item_count)])
        samples = zip(
            rng.normal(-20, 5, (item_count, 4)).tolist(), rng.choice(len(pool), item_count).tolist(), strict=True
        )
        rows = [
            {"type": f"type {index % TYPES}", "accuracy": score, "correct_prob": probability, "bits_per_byte": bits}
            | {"bytes": 30}
            | (
                {"logprobs": logprobs, "prediction": int(not score)}
                if kind == "choices"
                else {"completions": [pool[text]], "passed": [bool(score)]}
            )
            for index, ((score, probability, bits), (logprobs, text)) in enumerate(
                zip(columns.T.tolist(), samples, strict=True)
            )
        ]
        by_type = {f"type {index}": estimate_metrics(columns[:, index::TYPES]) for index in range(TYPES)}
        store.write(
            Record(step, Result(kind, METRICS, estimate_metrics(columns), by_type, rows, questions), step, 1e-3)
        )


def estimate_metrics(columns):
    return {metric.name: estimate_metric(metric, scores) for metric, scores in zip(METRICS, columns, strict=True)}


def time_command(*arguments):
    """Run a CLI command and return its wall and CPU seconds, including process startup."""
    start = time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "evalcallbacks", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_json_parsing(directory):
    start = time.process_time()
    for path in directory.rglob("step-*.json"):
        orjson.loads(path.read_bytes())
    return time.process_time() - start


def time_page_actions(path):
    """Print the latency of each page action."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        actions = {
            "open": (lambda: page.goto(path.as_uri()), ".item"),
            "next page": (lambda: page.click("#next"), "#count:has-text('21 to 40')"),
            "worst first": (lambda: page.select_option("#show", "worst"), "#count:text-matches('^1 to 20')"),
            "one item at every step": (lambda: page.locator(".item").first.click(), ".answers .sample"),
            "search": (lambda: page.fill("#search", "no such words"), "#count:has-text('No item')"),
        }
        for name, (action, selector) in actions.items():
            start = time.perf_counter()
            action()
            page.locator(selector).first.wait_for()
            print(f"  {name}: {time.perf_counter() - start:.2f} s")


def main(evaluation_count=100, item_count=10_000):
    gc.disable()  # `report` suspends garbage collection, so the baseline does too.
    print("--help: {:.2f} s ({:.2f} s of CPU)".format(*time_command("--help")))
    for kind in ("choices", "completions"):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            store_run(directory, kind, evaluation_count, item_count)
            (wall, cpu) = time_command("report", directory)
            baseline = time_json_parsing(directory)
            stored_bytes = sum(path.stat().st_size for path in directory.rglob("*.json"))
            print(f"{evaluation_count} evaluations of {item_count:,} {kind}, {stored_bytes / 1e6:.0f} MB stored")
            print(f"  report: {wall:.1f} s ({cpu:.1f} s of CPU, {cpu / baseline:.1f} times the baseline)")
            print(f"  page: {(directory / 'report.html').stat().st_size / 1e6:.1f} MB")
            print(
                "  compare: {:.1f} s ({:.1f} s of CPU)".format(*time_command("compare", f"{directory}@100", directory))
            )
            if shutil.which("chromium"):
                time_page_actions(directory / "report.html")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
