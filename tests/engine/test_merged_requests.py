import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from evalcallbacks import LanguageModel, MultipleChoice, PassAtK, Probes, evaluate
from evalcallbacks.engine.requests import GenerationRequest, ScoringRequest
from evalcallbacks.evaluation.runner import TaskRunner
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, PROMPTS
from tests.support.tiny_models import build_tiny_tokenizer

PROBES = [{"prompt": prompt, "expect": "cat", "reference": "the cat"} for prompt in PROMPTS]
CHOICES = [{"context": prompt, "choices": ["went home", "was red"], "answer": 0} for prompt in PROMPTS]

generation_requests = st.builds(
    GenerationRequest,
    prompts=st.lists(st.sampled_from(PROMPTS), max_size=3).map(tuple),
    samples=st.integers(1, 3),
    max_new_tokens=st.sampled_from([4, 18]),
    temperature=st.sampled_from([0.0, 0.7, 1.3]),
    stop=st.sampled_from([(), ("e",), ("a", "o")]),
    seed=st.integers(-1, 1),
)
scoring_requests = st.builds(ScoringRequest, st.lists(st.sampled_from(PAIRS), max_size=4).map(tuple))


def build_tasks():
    return [MultipleChoice(CHOICES), Probes(PROBES, max_new_tokens=6), PassAtK(PROBES, max_new_tokens=6)]


@pytest.mark.parametrize("way", ["native", "hooked", "plain"])
def test_merged_requests_give_the_results_of_separate_calls(way):
    lm = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer(), way=way, max_length=32)

    @settings(max_examples=12)
    @given(st.lists(generation_requests, min_size=2, max_size=4), st.lists(scoring_requests, max_size=2))
    def check(generations, scorings):
        responses = lm.compute_responses([*generations, *scorings])
        for request in generations:
            assert responses[request].results == lm.generate_details(**vars(request))
        for request in scorings:
            actual = [score.logprob for score in responses[request].results]
            assert actual == pytest.approx(lm.score(request.pairs), abs=5e-4)

    check()


def test_three_tasks_take_one_scoring_pass_and_one_decode_loop():
    model = zoo.build_native_gpt()
    shapes = []
    runner = TaskRunner(LanguageModel(model, build_tiny_tokenizer()), build_tasks())
    runner.run(0)
    runner.run(1)
    model.embedding.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    results = runner.run(2, strict=True)
    quick_check_passes = 2
    scoring_passes = 1
    prefill_passes = 1
    assert shapes[quick_check_passes + scoring_passes + prefill_passes :] == [(len(PROBES), 1 + 10)] * 5
    assert all(result.seconds > 0 for result in results.values())


def test_a_failed_request_affects_only_its_own_task():
    model = zoo.build_native_gpt()
    expected = evaluate(model, build_tiny_tokenizer(), build_tasks()[:2])

    def reject_many_samples(_, args):
        if len(args[0]) == len(PROBES) and args[0].shape[1] in (10, 11):
            raise RuntimeError("too many samples")

    model.embedding.register_forward_pre_hook(reject_many_samples)
    results = TaskRunner(LanguageModel(model, build_tiny_tokenizer()), build_tasks()).run(0)
    assert "too many samples" in results["pass_at_5"].error
    for name, result in expected.items():
        assert results[name].metrics["bits_per_byte"] == pytest.approx(result.metrics["bits_per_byte"], abs=1e-4)


def test_responses_are_discarded_after_their_evaluation():
    model = zoo.build_native_gpt()
    task = MultipleChoice(CHOICES)
    lm = LanguageModel(model, build_tiny_tokenizer())
    TaskRunner(lm, [task]).run(0)
    torch.nn.init.zeros_(model.norm.weight)
    scores = task.run(lm)
    uniform_logprob = -5.8636  # -ln(352)
    assert [score.logprob / score.tokens for score in scores] == pytest.approx(
        [uniform_logprob] * len(scores), abs=1e-3
    )
