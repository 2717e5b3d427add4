"""Curves from other programs' CSV files and TensorBoard directories."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger
from torch.utils.tensorboard import SummaryWriter

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.external_logs import ExternalLogOptions
from evalcallbacks.reports.sources import read_report

ACC = {"acc": {500: 0.25, 1000: 0.5}}


def read_curves(path, **options):
    return {history.tag: history.curve for history in read_report(path, ExternalLogOptions(**options)).histories}


def read_points(path, **options):
    curves = read_curves(path, **options)
    return {
        tag: {step: point.value for step, point in zip(curve.steps, curve.estimates, strict=True)}
        for tag, curve in curves.items()
    }


def write_csv(directory, text):
    path = directory / "scores.csv"
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step,acc\n1000,0.5\n500,0.25\n", ACC),
        ("My run\n\nStep;ACC\n500;0,25\n\n1.000;0,5\n", ACC),
        ('step,acc\n500,25%\n"1,000",50 %\n', ACC),
        ("step\tacc\tcheckpoint\n500.0\t2.5e-1\ta.ckpt\n1e3\t.5\tb.ckpt\n", ACC),
        ("step,acc,status\n500,0.25,ok\n1000,0.5,ok\nTotal,0.75,\n", ACC),
        ("metric,run,step,value\nacc,a b,500,0.25\nACC,A  b,1000,0.5\n", {"a b/acc": ACC["acc"]}),
        ("step,acc\n0.5k,0.25\n1K,0.5\n", ACC),
        ("step,metric,value\n500,acc,0.25\n500,lr,0.1\n500,loss,3\n1000,acc,0.5\n", ACC | {"loss": {500: 3}}),
        ("step,acc,loss\n500,0.25,3\n1000,0.5,n/a\n", ACC | {"loss": {500: 3}}),
        ("seed,step,acc\n1,5,0.1\n2,5,0.2\n", {"1/acc": {5: 0.1}, "2/acc": {5: 0.2}}),
        ("arm,step,acc\na,1,0.1\na,2,0.2\nb,3,0.3\nb,4,0.4\n", {"a/acc": {1: 0.1, 2: 0.2}, "b/acc": {3: 0.3, 4: 0.4}}),
        ("Wall time,Step,Value\n1.7e9,500,0.25\n1.8e9,1000,0.1\n1.9e9,1000,0.5\n", {"scores": ACC["acc"]}),
        ("run_id,key,value,step,timestamp\nab,acc,0.25,500,17\nab,acc,0.5,1000,18\n", ACC),
        ("Step,loss,acc\n500,No log,0.25\n1000,3,0.5\n", ACC | {"loss": {1000: 3}}),
        ("checkpoint,acc\n500,0.25\n1000,0.5\n", ACC),
        ("Step,acc,acc__MIN,acc__MAX\n500,0.25,0.25,0.25\n1000,0.5,0.5,0.5\n", ACC),
    ],
)
def test_csv_variants_are_parsed(tmp_path, text, expected):
    assert read_points(write_csv(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("when,acc\n1,0.5\n", "its columns are 'when', 'acc'. A \"step\" column"),
        ("step,acc\n", "it has no rows"),
        ("step,acc\n1,0.5\n2,oops\n3,0.6\n", "row 3: 'acc' is 'oops'"),
        ("step,acc\n1,0.5\nfinal,0.5\n", "row 3: the step 'final'"),
        ("run,step,acc\na,1,0.5\n,2,0.6\n", "row 3: 'run' is empty"),
        ("step,acc\n1,0.5\n-2,0.5\n", "row 3: the step '-2'"),
        ("step,acc\n1,0.5\n1,0.6\n", "row 3: duplicate 'acc' at step 1"),
        ("step;loss\n1;2,345\n2;2,123\n", "row 2: the comma in '2,345' may be a decimal or thousands separator"),
        ("step,lr\n1,0.1\n", "--tags with any of: lr"),
    ],
)
def test_invalid_csv_error_names_row_and_cause(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        read_points(write_csv(tmp_path, text))


@given(st.dictionaries(st.integers(0, 10**12), st.floats(allow_nan=False), min_size=1, max_size=8))
def test_numbers_round_trip_exactly(tmp_path_factory, values):
    text = "step,loss\n" + "".join(f"{step},{value!r}\n" for step, value in values.items())
    assert read_points(write_csv(tmp_path_factory.getbasetemp(), text)) == {"loss": values}


def test_lightning_metrics_csv_is_found_in_directory(tmp_path):
    logger = CSVLogger(tmp_path)
    for step, value in ACC["acc"].items():
        logger.log_metrics({"acc": value, "epoch": 0}, step)
        logger.log_metrics({"lr-AdamW": 0.1}, step)
    logger.save()
    assert read_points(tmp_path) == ACC


def test_direction_scale_chance_and_interval_are_inferred_from_columns(tmp_path):
    path = write_csv(tmp_path, "run,step,acc,acc_stderr,val_loss,reward,chance\nloss_ablation,1,40,1,2,3,25\n")
    acc, loss, reward = read_curves(path).values()
    assert (acc.metric.higher_is_better, acc.metric.bounds, acc.metric.chance) == (True, (0, 100), 25)
    assert acc.estimates[0] == pytest.approx((40, 38.04, 41.96), abs=1e-3)
    assert (loss.metric.higher_is_better, loss.metric.chance) == (False, None)
    assert reward.metric.higher_is_better
    overridden = read_curves(path, lower_is_better=["acc"], higher_is_better=["val*"])
    assert [curve.metric.higher_is_better for curve in overridden.values()] == [False, True, True]


def test_chance_on_wrong_scale_is_converted_or_rejected(tmp_path):
    assert read_curves(write_csv(tmp_path, "step,acc\n1,40\n"), chance=0.25)["acc"].metric.chance == 25
    with pytest.raises(SetupError, match=r"Use 0\.25"):
        read_curves(write_csv(tmp_path, "step,acc\n1,0.4\n"), chance=25)


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_directory_is_read_with_server_purge_semantics(tmp_path, new_style):
    for run, steps in [("a", [500, 1000, 1500]), ("a", [1000]), ("b", [500])]:
        with SummaryWriter(tmp_path / run, filename_suffix=str(steps[0])) as writer:
            for step in steps:
                writer.add_scalar("acc", step / 2000, step, new_style=new_style)
                writer.add_scalar("epoch", 0, step)
                writer.add_text("note", "text", step)
    assert read_points(tmp_path) == {"a/acc": ACC["acc"], "b/acc": {500: 0.25}}
    assert list(read_points(tmp_path, tags=["b/*"])) == ["b/acc", "b/epoch"]


def test_non_metric_and_auxiliary_tags_are_excluded(tmp_path):
    scores = ["eval/loss", "train/loss", "types/nouns", "tokens_correct"]
    others = ["train/learning_rate", "train/grad_norm", "eval/runtime", "eval/samples_per_second", "train/total_flos"]
    with SummaryWriter(tmp_path) as writer:
        for tag in scores + others:
            writer.add_scalar(tag, 1, 0)
        writer.flush()
        assert list(read_curves(tmp_path)) == scores
        writer.add_scalar("work/quiz/seconds", 1, 0)
    assert list(read_curves(tmp_path)) == ["eval/loss", "train/loss", "tokens_correct"]


def test_truncated_event_file_yields_complete_events(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in (500, 1000, 1500):
            writer.add_scalar("acc", step / 2000, step)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for byte_count in range(1, 40):
        path.write_bytes(content[:-byte_count])
        assert read_points(path) == ACC


def test_long_curve_is_subsampled_and_keeps_endpoints(tmp_path):
    text = "step,loss\n" + "".join(f"{step},{1 + math.exp(-step / 100)}\n" for step in range(2000))
    steps = read_curves(write_csv(tmp_path, text))["loss"].steps
    assert (steps[0], steps[-1], len(steps)) == (0, 1999, 500)


@pytest.mark.external
def test_public_curves_are_read(data_dir):
    pythia = read_curves(data_dir / "curves" / "pythia.csv")
    assert len(pythia) == 8 * 7
    assert pythia["pythia-1.4b/arc_challenge"].metric.chance == 0.25
    assert len(read_curves(data_dir / "curves" / "olmo_ladder.csv")) == 12 * 4 * 2


def test_falling_curve_of_unknown_direction_gets_note(tmp_path):
    rows = "".join(f"{step},{1 / step},{1 / step},{1 / step},{step}\n" for step in range(1, 13))
    path = write_csv(tmp_path, f"step,custom_a,acc,loss,custom_b\n{rows}")
    assert [history.name for history in read_report(path, ExternalLogOptions()).histories if history.notes] == [
        "custom_a"
    ]
    for overridden in (
        ExternalLogOptions(lower_is_better=["custom_a"]),
        ExternalLogOptions(higher_is_better=["custom_a"]),
    ):
        assert not any(history.notes for history in read_report(path, overridden).histories)
