"""The host work of one evaluation of the built-in tasks: all but the forward passes and their sampling.

    python -m benchmarks.host_time [--profile]

`BenchmarkCallback` runs 25 evaluations of the reference model with a TensorBoard logger. The scorer and the decode loop
are replaced by random scores and passages of TinyStories, which leaves decoding to text, grading, intervals, verdicts,
storing, logging, and saving and restoring the training state.
"""

import argparse
import contextlib
import cProfile
import pstats
import time
from statistics import mean, median
from unittest.mock import patch

import numpy as np

from benchmarks.against_loops import train_story_tokenizer
from benchmarks.run_share import CONFIG, EVALUATIONS, build_batches, time_worker_thread, train
from evalcallbacks import BenchmarkCallback
from evalcallbacks.engine.backends.selection import BackendSelector
from evalcallbacks.tinylm.module import silence_lightning


class TimedCallback(BenchmarkCallback):
    """Evaluates at every second step, so that the step between logs the results, as in a real run."""

    def __init__(self, tokenizer, profile):
        super().__init__(tokenizer, every_n_steps=2, max_length=CONFIG["model"]["block_size"])
        self._profile = profile or contextlib.nullcontext()
        self.step_seconds = []

    def on_train_batch_end(self, *args):
        if self.session.writer.pending_write is not None:
            self.session.writer.pending_write.future.result()  # A real run has more steps for it to end in.
        start_time = time.perf_counter()
        with self._profile:
            super().on_train_batch_end(*args)
        self.step_seconds.append(time.perf_counter() - start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true")
    profile = cProfile.Profile() if parser.parse_args().profile else None
    silence_lightning()
    tokenizer = train_story_tokenizer(CONFIG["data"]["vocab_size"])
    batches = build_batches(tokenizer, 2 * (EVALUATIONS - 1))
    passages = np.concatenate([batch.numpy() for batch in batches])[:, :240].reshape(-1, 20)
    generator = np.random.default_rng(0)

    def sample_passages(backend, jobs, *args, **kwargs):
        sequences = np.concatenate([job.sequences for job in jobs])
        return [(sequences, passages[generator.integers(len(passages), size=len(sequences))])]

    def score_randomly(backend, plan, request_count, *args):
        return generator.uniform([[-30], [1]], [[-10], [2]], (2, request_count))

    callback = TimedCallback(tokenizer, profile)
    with (
        time_worker_thread() as worker,
        patch("evalcallbacks.engine.language_model.run_decode_loop", sample_passages),
        patch("evalcallbacks.engine.language_model.score_batches", score_randomly),
        patch.object(BackendSelector, "_find_backend", lambda selector, *_: selector._plain),
    ):
        train([batch[:1, :17] for batch in batches], [callback])
    logging_ms, evaluation_ms = 1e3 * np.reshape(callback.step_seconds, (-1, 2)).T
    total_ms = logging_ms + evaluation_ms
    print(
        f"Host time per evaluation on the training thread: median {median(total_ms):.1f} ms, mean {mean(total_ms):.1f} "
        f"({median(logging_ms):.1f} ms of logging after the next step). Worker thread: {1e3 * median(worker):.1f} ms."
    )
    if profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(90)
