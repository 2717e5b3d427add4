import gzip
import json
import random
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import LCSseq

from evalcallbacks.audit.contamination import index, search
from evalcallbacks.audit.contamination.search import Phrase, find_phrases
from evalcallbacks.data import documents
from evalcallbacks.errors import SetupError

ITEM = "Mia left her yellow boots beside the pond, so the frogs moved in."
VOCABULARY = [f"{a}{b}{c}" for a in "bdfgklmnpr" for b in "aeiou" for c in "stvz"]


def generate_filler(word_count, seed=0):
    words = random.Random(seed).choices(VOCABULARY, k=word_count)
    return "".join(word + ("\n" if position % 10 == 9 else " ") for position, word in enumerate(words))


def search_text(tmp_path, text, *phrases, name="train.txt"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    matches = find_phrases([Phrase(phrase) for phrase in phrases], tmp_path / name)
    return [match and (match.line, match.exact) for match in matches]


def compute_lcs_length(first, second):
    row = [0] * (len(second) + 1)
    for word in first:
        previous_row = row
        row = [0]
        for position, second_word in enumerate(second):
            row.append(
                previous_row[position] + 1 if word == second_word else max(previous_row[position + 1], row[position])
            )
    return row[-1]


@given(st.lists(st.integers(0, 4), max_size=80), st.lists(st.integers(0, 5), max_size=80))
def test_rapidfuzz_matches_the_reference_lcs_for_hashes_and_words(first, second):
    expected = compute_lcs_length(first, second)
    assert LCSseq.similarity(first, second) == expected
    assert LCSseq.similarity([f"w{n}" for n in first], [f"w{n}" for n in second]) == expected


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (ITEM, (4, True)),
        (ITEM.upper(), (4, True)),
        (ITEM.replace(" ", " \t\n\u00a0"), (4, True)),
        (ITEM.replace(",", " --").replace("yellow", '"yel\u00adlow"'), (4, True)),
        (ITEM.replace("Mia", "Sue"), (4, False)),
        (ITEM.replace("Mia", "Aim"), (4, False)),
        (ITEM.replace("yellow ", "").replace("frogs", "toads"), (4, False)),
        (ITEM.replace("pond,", "pond behind the old mill one day,"), (4, False)),
        (ITEM.replace("Mia", "Sue").replace("yellow", "red").replace("frogs", "toads"), None),
        (" ".join(reversed(ITEM.split())), None),
        (ITEM.replace("beside", "beside <|endoftext|>"), None),
        (ITEM.replace("beside", "beside " + generate_filler(30)), None),
    ],
)
def test_variant_is_an_exact_match_a_near_match_or_no_match(tmp_path, variant, expected):
    assert search_text(tmp_path, f"{generate_filler(30)}{variant}\n{generate_filler(30, 1)}", ITEM) == [expected]


@pytest.mark.parametrize(
    ("item", "replacement"),
    [
        ("민수는 아침에 일어나서 우산을 들고 학교에 가다가 강아지를 만났다.", ("민수는", "지아는")),
        ("小明早上起来以后带着雨伞去学校的路上遇到一只小狗。", ("小明", "阿红")),
        ("Zoé a mangé une crème brûlée près de la rivière cet été.", ("Zoé", "Léa")),
    ],
)
def test_any_script_and_unicode_form_is_found(tmp_path, item, replacement):
    assert search_text(tmp_path, f"{generate_filler(10)}{unicodedata.normalize('NFD', item)}", item) == [(2, True)]
    assert search_text(tmp_path, f"{generate_filler(10)}{item.replace(*replacement)}", item) == [(2, False)]


def test_first_exact_match_takes_precedence(tmp_path):
    text = "\n".join([ITEM.replace("Mia", "Sue"), generate_filler(100) + ITEM, generate_filler(100, 1) + ITEM])
    assert search_text(tmp_path, text, ITEM) == [(12, True)]


@pytest.mark.parametrize("seed", range(4))
def test_inserted_items_are_found_on_their_lines_across_block_boundaries(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(search, "BLOCK_CHARACTERS", 997)
    monkeypatch.setattr(search, "SAMPLE_CHARACTERS", 2000)
    monkeypatch.setattr(documents, "CHUNK_LENGTH", 2503)
    monkeypatch.setattr(index, "MAX_HITS", 4)
    rng = random.Random(seed)
    items = [rng.choices(VOCABULARY, k=rng.randint(8, 12 if seed % 2 else 60)) for _ in range(300)]
    text = ""
    expected = []
    for number, words in enumerate(items[:200]):
        changed = rng.sample(range(len(words)), number % 2 * (len(words) // 5))
        text += generate_filler(10 * rng.randrange(3), rng.random()) + "<|endoftext|>" * (rng.random() < 0.02)
        expected.append((text.count("\n") + 1, not changed))
        text += " ".join("other" if position in changed else word for position, word in enumerate(words)) + "\n"
    matches = search_text(tmp_path, text, *map(" ".join, items))
    assert [match and match[1] for match in matches] == [exact for _, exact in expected] + [None] * 100
    assert matches[:200:2] == expected[::2]
    # A word on the previous line can match a replaced word.
    assert all(0 <= line - match[0] <= 1 for match, (line, _) in zip(matches[1:200:2], expected[1::2], strict=True))


def test_match_in_a_directory_has_the_file_and_json_lines_record_number(tmp_path):
    (tmp_path / "a.txt").write_text(generate_filler(50))
    records = [{"text": generate_filler(50)}, {"text": generate_filler(50) + ITEM}]
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    assert find_phrases([Phrase(ITEM)], tmp_path) == [search.Match(str(tmp_path / "b.jsonl.gz"), 2, True)]


def test_near_matches_can_be_disabled(tmp_path):
    (tmp_path / "t.txt").write_text("one two three four five six")
    phrases = [
        Phrase(text, allow_near_match=False)
        for text in ("two three", "one two three four nine six", "five six", "", "?!")
    ]
    assert [bool(match) for match in find_phrases(phrases, tmp_path / "t.txt")] == [True, False, True, False, False]


def test_corpus_without_words_is_rejected(tmp_path):
    with pytest.raises(SetupError, match="contains no text"):
        search_text(tmp_path, " \n", ITEM)


def test_a_text_of_one_repeated_word_does_not_stall_the_search(tmp_path):
    assert search_text(tmp_path, "ha " * 200_000, "ha " * 12 + "said the one who was last", "ha " * 20) == [
        None,
        (1, True),
    ]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_text(tmp_path):
    peaks = []
    for megabytes in (8, 80):
        (tmp_path / "t.txt").write_text(generate_filler(250_000) * megabytes)
        tracemalloc.start()
        find_phrases([Phrase(ITEM)], tmp_path / "t.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
