import pandas as pd
import pytest

from evalcallbacks.audit.item_checks import check_items
from evalcallbacks.cli.chosen_tasks import create_named_task
from evalcallbacks.data.items import load_choice_items, load_items, load_probe_items
from evalcallbacks.data.layouts import describe_context_ambiguity
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.generation import Probes
from evalcallbacks.tasks.multiple_choice import MultipleChoice

HEADERLESS = (
    'Which is a metal?,wood,iron,glass,silk,B\n"Of these, a set of people is a",group,id,type,rock,A\n2+2=,1,2,3,4,D\n'
)
CHOICE_ITEMS = [
    {"context": "Which is a metal?", "choices": ["wood", "iron", "glass", "silk"], "answer": 1},
    {"context": "Of these, a set of people is a", "choices": ["group", "id", "type", "rock"], "answer": 0},
    {"context": "2+2=", "choices": ["1", "2", "3", "4"], "answer": 3},
]


def write_table(tmp_path, text):
    path = tmp_path / "quiz.csv"
    path.write_text(text, encoding="utf-8")
    return path


def get_choice_fields(items):
    return [{field: item[field] for field in ("context", "choices", "answer")} for item in items]


def map_by_position(row):
    context, *choices, answer = row.values()
    return {"context": context, "choices": choices, "answer": answer}


@pytest.mark.parametrize("fields", [None, map_by_position, {"context": 0, "choices": [*"1234"], "answer": "5"}])
@pytest.mark.parametrize("preamble", ["", "\ufeffMy quiz\n\n", "0,1,2,3,4,5\n"])
def test_a_headerless_table_loads_every_row(tmp_path, preamble, fields):
    path = write_table(tmp_path, preamble + HEADERLESS)
    assert get_choice_fields(load_items(path, fields=fields)) == CHOICE_ITEMS


def test_one_headerless_row_and_a_headerless_data_frame_load(tmp_path):
    assert load_choice_items(write_table(tmp_path, HEADERLESS.splitlines()[0])) == CHOICE_ITEMS[:1]
    assert load_choice_items(pd.read_csv(write_table(tmp_path, HEADERLESS), header=None)) == CHOICE_ITEMS


@pytest.mark.parametrize("header", ["goal,w,x,y,z,label", "What is the question?,First,Second,Third,Fourth,Key"])
def test_a_header_of_unknown_names_is_not_an_item(tmp_path, header):
    assert load_choice_items(write_table(tmp_path, f"{header}\n{HEADERLESS}"), fields=map_by_position) == CHOICE_ITEMS


def test_a_first_row_without_an_answer_is_reported(tmp_path):
    with pytest.raises(SetupError, match='row 1: "answer" is missing'):
        load_choice_items(write_table(tmp_path, "Which?,a,b,c,d\n" + HEADERLESS * 2))


@pytest.mark.parametrize(
    "text",
    [
        "q1,Pick the metal,wood,iron,B\nq2,Pick the cloth,silk,iron,A\n",
        "Tom has a cup.,What has he?,a cup,a hat,A\nAnn has a hat.,What has she?,a cup,a hat,B\n",
        "It fell.,effect,It broke.,It sang.,0\nIt shone.,cause,He hid it.,He waxed it.,1\nI ran.,cause,Late.,Sad.,0\n",
        "".join(f"Text {index}.,Topic {index}.,yes,no,{'AB'[index % 2]}\n" for index in range(30)),
        "What is frozen water?,ice\nWhat do bees make?,honey\n",
    ],
)
def test_a_headerless_table_with_another_plausible_layout_is_rejected(tmp_path, text):
    with pytest.raises(SetupError, match=r"quiz.csv has no header.*`fields`"):
        load_items(write_table(tmp_path, text))


def test_headerless_probes_load_every_row_with_fields(tmp_path):
    path = write_table(tmp_path, "What is frozen water?,ice\nWhat do bees make?,honey\n")
    items = load_probe_items(path, fields={"prompt": "0", "answer": "1"})
    assert [item["expect_answer"] for item in items] == ["ice", "honey"]


def test_a_sentence_with_a_blank_loads_with_answers_numbered_like_its_columns(tmp_path):
    text = "sentence,option1,option2,answer\nThe _ barked.,dog,cat,1\nThe _ purred.,dog,cat,2\n"
    assert get_choice_fields(load_items(write_table(tmp_path, text))) == [
        {"context": "The _ barked.", "choices": ["dog", "cat"], "answer": 0},
        {"context": "The _ purred.", "choices": ["dog", "cat"], "answer": 1},
    ]


def test_a_question_and_answer_sheet_loads_as_probes(tmp_path):
    path = write_table(tmp_path, 'Question,Answer\nWhat is 2+2?,4|four\nWhere?,"Paris, Texas"\n')
    task = create_named_task(str(path))
    assert type(task) is Probes
    assert [item["expect_answer"] for item in task.items] == [["4", "four"], "Paris, Texas"]
    assert "no_expectation" not in {finding.kind for finding in check_items(path).findings}
    assert "expect_answer" not in load_probe_items(path, need_expectation=False)[0]  # a check's fingerprint digests it


@pytest.mark.parametrize("choices", [{"options": ["x", "y"]}, {"sol1": "x", "sol2": "y"}, {"A": "x", "B": "y"}])
def test_an_answer_that_selects_a_choice_is_not_an_expectation(choices):
    with pytest.raises(SetupError, match="no expectation"):
        load_probe_items([{"question": "Which?", "answer": 1, **choices}])


def build_rows(name, questions):
    return [
        {name: f"The vase fell {index} times.", "question": question, "choices": ["x", "y"], "label": index % 2}
        for index, question in enumerate(questions)
    ]


@pytest.mark.parametrize(
    ("name", "questions", "is_ambiguous"),
    [
        ("premise", ["cause", "effect"], True),
        ("satz", ["cause", "effect"] * 3, True),
        ("Passage", ["What fell?", "How often?"], True),
        ("explanation", ["What fell?", "How often?"], False),
        ("passage", ["The vase fell 0 times. What fell?"], False),
    ],
)
def test_question_is_not_the_context_if_another_column_may_be(name, questions, is_ambiguous):
    rows = build_rows(name, questions)
    flaws = {flaw.kind: flaw.summary for flaw in check_items(rows, fields={"answer": "label"}).flaws}
    assert (f'"{name}"' in flaws.get("ambiguous_context", "")) == is_ambiguous
    for column in (name, "question"):
        fields = {"answer": "label", "context": column}
        assert describe_context_ambiguity(load_items(rows, fields=fields), fields) is None


def test_a_task_rejects_an_ambiguous_context_unless_it_has_a_template():
    rows = build_rows("premise", ["cause", "effect"])
    with pytest.raises(SetupError, match='"premise"'):
        MultipleChoice(rows, fields={"answer": "label"})
    task = MultipleChoice(rows, fields={"answer": "label"}, template="{premise} The {question}:")
    assert task.questions()[0]["prompt"] == "The vase fell 0 times. The cause:"


def test_an_answer_text_matches_its_choice_in_another_normalization_form():
    assert load_choice_items([{"context": "x", "choices": ["tea", "café"], "answer": "cafe\u0301"}])[0]["answer"] == 1


def test_a_header_that_ends_in_choice_letters_is_not_a_row_of_data(tmp_path):
    path = write_table(tmp_path, "no.,question,answer,A,B\n1,1+1=,A,2,3\n2,2+2=,B,3,4\n")
    assert [item["answer"] for item in load_items(path)] == [0, 1]


@pytest.mark.parametrize(
    ("last_row", "cause"),
    [("Loss?;(7)", "negative"), ("Loss?;7-", "negative"), ("Cost?;1.250", "decimal comma"), ("Total;2,5", "total")],
)
def test_an_ambiguous_spreadsheet_answer_is_rejected(tmp_path, last_row, cause):
    with pytest.raises(SetupError, match=f"row 3: .*{cause}"):
        load_probe_items(write_table(tmp_path, f"question;answer\nHalf of 5?;2,5\n{last_row}\n"))


def test_three_decimals_are_accepted_without_a_decimal_comma(tmp_path):
    items = load_probe_items(write_table(tmp_path, "question;answer\nHalf of 5?;2.5\nPi?;3.142\n"))
    assert [item["expect_answer"] for item in items] == ["2.5", "3.142"]
