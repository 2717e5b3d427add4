import numpy as np
import pandas as pd
import pytest
from scipy import stats

from evalcallbacks.audit.ratings import compute_agreement, open_ratings
from evalcallbacks.schema import Record
from tests.support.candidate_runs import STEP, build_judge_result, store_candidate_run


@pytest.mark.parametrize(("count", "status"), [(19, "not measured"), (20, "undecided"), (400, "pass")])
def test_agreement_passes_only_if_the_whole_interval_is_above_the_threshold(count, status):
    human, noise = np.linalg.qr(np.c_[np.ones(count), np.random.default_rng(0).normal(size=(count, 2))])[0].T[1:]
    result = compute_agreement(2.5 + human, 2.5 + 0.8 * human + 0.6 * noise)
    assert (result.pearson.value, result.status) == (pytest.approx(0.8), status)


def test_rating_does_not_apply_to_a_different_completion_after_resume(tmp_path):
    store = store_candidate_run(tmp_path)
    assert len(open_ratings(store).compute_mean_grades("score")) == 50
    store.write(Record(STEP, build_judge_result(STEP, texts=[f" Other {n}" for n in range(100)])))
    assert open_ratings(store).compute_mean_grades("score") == {}


@pytest.mark.external
@pytest.mark.parametrize("judge", ["chatgpt", "beluga_13b", "mistral_7b"])
def test_agreement_on_hanna_matches_scipy_and_every_judge_fails(data_dir, judge):
    table = pd.read_csv(data_dir / "ratings" / "hanna_coherence.csv")
    human = table[["human_1", "human_2", "human_3"]].mean(axis=1)
    result = compute_agreement(human, table[judge])
    expected = stats.pearsonr(human, table[judge])
    assert result.pearson == pytest.approx((expected.statistic, *expected.confidence_interval()), abs=1e-12)
    assert result.spearman.value == pytest.approx(stats.spearmanr(human, table[judge]).statistic, abs=1e-12)
    assert (result.pair_count, result.status) == (1056, "fail")
