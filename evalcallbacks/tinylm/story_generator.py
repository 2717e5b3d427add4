"""Generates the short stories of the demo corpus from a seed and the templates in `data/`.

Each story keeps to related subjects, which a tiny model can learn in a minute. A subject is either a fact from
`data/topics`, with its own templates, or a setting from `data/settings`: a set of related words for the shared
templates. In a template, `[this|that]` is a random choice, and `{name}` is a field of the subject or an entry of
`data/story.yaml`. `{name:past}` and `{name:ing}` inflect its first word.
"""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from evalcallbacks.tasks.matching import inflection

DATA_DIRECTORY = Path(__file__).parent / "data"
STORY_COUNT = 16_000
SETTING_FIELDS = ("thing", "deed", "event", "trait", "mood")
SETTING_WEIGHT = 16  # The sampling weight of a setting, which has many more distinct renderings than a fact.
MAX_SAMPLING_ATTEMPTS = 4

_CHOICE = re.compile(r"\[([^\[\]]*)\]")
_SLOT = re.compile(r"\{(\w+)(?::(past|ing))?\}")
_A_BEFORE_VOWEL = re.compile(r"\b([Aa]) (?=[aeiou]|hour)")
_SENTENCE_START = re.compile(r'(?:^"?|[.!?] "?|\." "?|, ")[a-z]|\bi\b')


@dataclass(frozen=True, eq=False)
class Subject:
    """The field values and templates of one fact or setting, and its relative sampling weight."""

    fields: dict[str, str]
    templates: list[str]
    weight: float


def generate_stories(count: int = STORY_COUNT, seed: int = 0) -> Iterator[str]:
    """Yield `count` stories, determined by `seed`."""
    rng = random.Random(seed)
    grammar = _load_yaml(DATA_DIRECTORY / "story.yaml")
    subjects = [*_load_facts(), *_load_settings(grammar["sentences"])]
    transitions = _compute_transitions(subjects)
    for subject in rng.choices(subjects, [subject.weight for subject in subjects], k=count):
        story = StoryBuilder(grammar, rng)
        candidates, weights = transitions[subject]
        scenes = [subject, *rng.choices(candidates, cum_weights=weights, k=rng.randint(3, 5))]
        sentences = [story.render_template("{opening}")] if rng.random() < 0.1 else []
        sentences += map(story.render_scene, scenes)
        sentences += [story.render_template("{ending}")] if rng.random() < 0.05 else []
        yield _SENTENCE_START.sub(lambda match: match[0].upper(), _A_BEFORE_VOWEL.sub(r"\1n ", " ".join(sentences)))


def inflect_verb(verb: str, form: str, irregular_past: dict[str, str]) -> str:
    """Return the "past" or "ing" form of a verb of the corpus.

    >>> [inflect_verb(verb, form, {}) for verb in ("hop", "bake", "cry") for form in ("past", "ing")]
    ['hopped', 'hopping', 'baked', 'baking', 'cried', 'crying']
    """
    past, participle = inflection.inflect_verb(verb)
    return participle if form == "ing" else irregular_past.get(verb, past)


class StoryBuilder:
    """Renders the templates of one story, with the same characters and objects bound throughout."""

    def __init__(self, grammar: dict[str, Any], rng: random.Random) -> None:
        self.grammar = grammar
        self.rng = rng
        self.bindings: dict[str, str] = {}
        self.used_values: set[str] = set()
        for suffix in ("", "2"):
            child = rng.choice(grammar["children"])
            self.bindings |= {word + suffix: value for word, value in child["words"].items()}
            self.bindings["name" + suffix] = self._sample_unbound_word(child["names"])

    def render_scene(self, subject: Subject) -> str:
        """Bind the fields of `subject` and render one of its templates."""
        self.bindings |= subject.fields
        return self.render_template(self.rng.choice(subject.templates))

    def render_template(self, text: str) -> str:
        """Resolve the random choices in `text`, then its slots."""
        while "[" in text:
            text = _CHOICE.sub(lambda choice: self.rng.choice(choice[1].split("|")), text)
        return _SLOT.sub(self._render_slot, text)

    def _render_slot(self, slot: re.Match[str]) -> str:
        name, form = slot.groups()
        if name in self.grammar["phrases"]:
            return self.render_template(self.rng.choice(self.grammar["phrases"][name]))
        if name not in self.bindings:
            self.bindings[name] = self._sample_unbound_word(self.grammar["things"][name.removesuffix("2")])
        first, space, rest = self._sample_unused_value(self.bindings[name]).partition(" ")
        return (inflect_verb(first, form, self.grammar["irregular_past"]) if form else first) + space + rest

    def _sample_unused_value(self, choices: str) -> str:
        """Render `choices`, retrying up to `MAX_SAMPLING_ATTEMPTS` times for a value that the story has not used."""
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            if (text := self.render_template(choices)) not in self.used_values or text == choices:
                break
        self.used_values.add(text)
        return text

    def _sample_unbound_word(self, words: str) -> str:
        bound_values = set(self.bindings.values())
        return self.rng.choice([word for word in words.split(", ") if word not in bound_values])


def _load_facts() -> Iterator[Subject]:
    for topic in (
        topic for file in sorted(DATA_DIRECTORY.glob("topics/*.yaml")) for topic in _load_yaml(file).values()
    ):
        for line in topic["facts"].splitlines():
            fields = dict(zip(topic["fields"], line.split("; "), strict=True))
            yield Subject(fields, topic["tellings"].splitlines(), topic.get("weight", 1))


def _load_settings(sentences: list[str]) -> Iterator[Subject]:
    for file in sorted(DATA_DIRECTORY.glob("settings/*.txt")):
        for line in file.read_text(encoding="utf-8").splitlines():
            choices = (f"[{words.replace(', ', '|')}]" for words in line.split("; "))
            yield Subject(dict(zip(SETTING_FIELDS, choices, strict=True)), sentences, SETTING_WEIGHT)


def _compute_transitions(subjects: list[Subject]) -> dict[Subject, tuple[list[Subject], list[float]]]:
    """Return each subject's successors and their cumulative weights: itself, and subjects that share rare words."""
    words = {subject: _extract_words(subject) for subject in subjects}
    subjects_by_word = defaultdict(list)
    for subject in subjects:
        for word in words[subject]:
            subjects_by_word[word].append(subject)
    transitions = {}
    for subject in subjects:
        weights: dict[Subject, float] = defaultdict(float, {subject: 1e-9})
        for neighbors in (subjects_by_word[word] for word in words[subject]):
            for other in neighbors:
                weights[other] += other.weight / len(neighbors) ** 3
        transitions[subject] = list(weights), list(itertools.accumulate(weights.values()))
    return transitions


def _extract_words(subject: Subject) -> list[str]:
    return sorted(set(re.findall(r"[a-z]{3,}", _SLOT.sub("", " ".join(subject.fields.values())))))


def _load_yaml(file: Path) -> Any:
    return yaml.safe_load(file.read_text(encoding="utf-8"))
