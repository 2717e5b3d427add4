"""The agreement of three model judges with HANNA's coherence ratings, as `evalcallbacks rate` and SciPy compute it.

EVALCALLBACKS_DATA=... python -m benchmarks.judge_agreement
"""

import pandas as pd
from scipy import stats

from benchmarks.public_data import get_data_directory
from evalcallbacks.audit.ratings import compute_agreement
from evalcallbacks.reports.terminal import format_estimate
from evalcallbacks.stats.correlation import estimate_spearman

if __name__ == "__main__":
    table = pd.read_csv(get_data_directory() / "ratings" / "hanna_coherence.csv")
    human_scores = table[["human_1", "human_2", "human_3"]].mean(axis=1)
    length_correlation = estimate_spearman(human_scores, table["length"]).value
    print(f"{len(table):,} stories; the raters' Spearman with length {length_correlation:.2f}")
    for judge in ("chatgpt", "beluga_13b", "mistral_7b"):
        actual, r = compute_agreement(human_scores, table[judge]), stats.pearsonr(human_scores, table[judge])
        expected = (r.statistic, *r.confidence_interval(), stats.spearmanr(human_scores, table[judge]).statistic)
        difference = max(abs(a - b) for a, b in zip((*actual.pearson, actual.spearman.value), expected, strict=True))
        print(
            f"{judge:<11} Pearson {format_estimate(actual.pearson)}  Spearman {format_estimate(actual.spearman)}  "
            f"{actual.status}  with length {estimate_spearman(table[judge], table['length']).value:.2f}  "
            f"difference from SciPy {difference:.0e}"
        )
