"""Model prices, and the tracker that enforces `max_dollars`."""

import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

from evalcallbacks.store.jsonl_log import JsonlLog
from evalcallbacks.tasks.judge.graders import TokenUsage
from evalcallbacks.tasks.judge.prompt import GradingError

LONG_CONTEXT_THRESHOLD = 100_000


class Prices(NamedTuple):
    """Dollars per million tokens. `long_context_factor` scales both above `LONG_CONTEXT_THRESHOLD` input tokens."""

    input: float
    output: float
    long_context_factor: float = 1.0

    def compute_cost(self, usage: TokenUsage) -> float:
        """Return the cost of one request in dollars."""
        factor = self.long_context_factor if usage.input > LONG_CONTEXT_THRESHOLD else 1.0
        return factor * (usage.input * self.input + usage.output * self.output) / 1e6


#: The models of anthropic 2.25, at the prices in litellm 1.117.1.
LIST_PRICES = {
    "claude-haiku-4-5": Prices(1, 5),
    "claude-haiku-5-5": Prices(0.1, 0.5, long_context_factor=5),
    "claude-sonnet-4-6": Prices(3, 15),
    "claude-sonnet-5": Prices(2, 10),
    "claude-sonnet-5-5": Prices(2, 10),
    "claude-sonnet-5-6": Prices(2, 10),
    "claude-opus-4-5": Prices(5, 25),
    "claude-opus-4-6": Prices(5, 25),
    "claude-opus-4-7": Prices(5, 25),
    "claude-opus-4-8": Prices(5, 25),
    "claude-opus-5": Prices(5, 25),
    "claude-opus-5-5": Prices(4, 20),
    "claude-opus-5-6": Prices(4, 20),
    "claude-fable-5": Prices(10, 50),
    "claude-fable-5-1": Prices(10, 50),
    "claude-fable-5-2": Prices(8, 40),
    "claude-mythos-5": Prices(10, 50),
    "claude-mythos-5-1": Prices(10, 50),
    "claude-mythos-5-2": Prices(8, 40),
}
#: For a model that is not listed: twice the highest price that Anthropic has listed, that of Opus 4.1.
ASSUMED_PRICES = Prices(30, 150)


def get_list_prices(model: str) -> Prices | None:
    """Return the prices for a model alias or dated model id, or None if it is not listed.

    >>> get_list_prices("claude-haiku-4-5-20251001").output
    5
    """
    return LIST_PRICES.get(re.sub(r"-\d{8}$", "", model))


class SpendTracker:
    """Records a run's spending in a log file and enforces `max_dollars`.

    The maximum cost of a request is logged before it is sent, and corrected after the response. The total is therefore
    never below the billed amount, even with concurrent requests or if the process is killed.
    """

    def __init__(self, path: Path | None, prices: Prices, max_dollars: float) -> None:
        self.prices = prices
        self.max_dollars = max_dollars
        self.dollars = 0.0
        self.input_tokens = self.output_tokens = 0
        self._logs = _open_spending_logs(path)
        self._condition = threading.Condition()
        self._in_flight_count = 0
        self._read_new_entries()

    def reserve(self, max_usage: TokenUsage, deadline: float) -> float:
        """Reserve and return the cost of `max_usage`. Raises `GradingError` if it would exceed `max_dollars`."""
        dollars = self.prices.compute_cost(max_usage)
        with self._condition:
            # In-flight requests release most of their reservation when they complete.
            timeout = deadline - time.monotonic()
            self._condition.wait_for(lambda: self._can_afford(dollars) or not self._in_flight_count, timeout)
            if not self._can_afford(dollars):
                raise GradingError("spending_cap")
            self._append_entry({"dollars": dollars})
            if not self._can_afford(0.0):  # Another process of this run reserved first.
                self._append_entry({"dollars": -dollars})
                raise GradingError("spending_cap")
            self._in_flight_count += 1
        return dollars

    def settle(self, reserved_dollars: float, usage: TokenUsage | None) -> None:
        """Replace a reservation with the actual cost. If `usage` is None, the reservation counts as spent."""
        with self._condition:
            self._in_flight_count -= 1
            self._condition.notify_all()
            if usage is not None:
                correction = self.prices.compute_cost(usage) - reserved_dollars
                self._append_entry({"dollars": correction, "input_tokens": usage.input, "output_tokens": usage.output})

    def _can_afford(self, dollars: float) -> bool:
        return self.dollars + dollars <= self.max_dollars

    def _append_entry(self, entry: dict[str, float]) -> None:
        for log in self._logs:
            log.append(entry)
        self._read_new_entries()

    def _read_new_entries(self) -> None:
        for entry in self._logs[0].read_new():
            self.dollars += entry.get("dollars", 0.0)
            self.input_tokens += entry.get("input_tokens", 0)
            self.output_tokens += entry.get("output_tokens", 0)


def _open_spending_logs(path: Path | None) -> list[JsonlLog]:
    """Return the primary log, followed by its replica if `path` is a copy.

    A run that resumes in another directory copies its files. The original log stays primary while it is accessible;
    otherwise every resume from the same checkpoint could spend the same budget again.
    """
    if path is None:
        return [JsonlLog(None)]
    primary_paths = [Path(entry["home"]) for entry in JsonlLog(path).read_new() if "home" in entry]
    if not primary_paths or not os.access(primary_paths[-1], os.R_OK | os.W_OK):
        JsonlLog(path).append({"home": str(path.resolve())})
    elif not primary_paths[-1].samefile(path):
        shutil.copyfile(primary_paths[-1], path)
        return [JsonlLog(primary_paths[-1]), JsonlLog(path)]
    return [JsonlLog(path)]
