"""A fake `LanguageModel` whose outputs are defined by the test."""

from types import SimpleNamespace

from evalcallbacks.engine.requests import Completion, Score


def render_tagged_chat(messages):
    return "".join(f"<{turn['role']}>{turn['content']}</>" for turn in messages) + "<assistant>"


class ScriptedModel:
    """Scores with `logprob(context, continuation)` and generates with `complete(prompt, sample_index)`.

    Each word is one token. An input that contains "long" is reported as truncated, and a completion that ends in
    "..." as cut off.
    """

    def __init__(self, logprob=lambda *pair: -1.0, complete=lambda *request: "", render_chat=None):
        self.logprob = logprob
        self.complete = complete
        self.tokenizer = SimpleNamespace(
            chat_template=render_chat and render_chat.__name__,
            render_chat=lambda messages, arguments=None: render_chat(messages),
            chat_template_reads_date=False,
            has_reasoning_tags=False,
            uses_byte_fallback=lambda text: False,
            remove_special_tokens=lambda text: text,
            fingerprint="words",
            encode=lambda texts: [text.split() for text in texts],
        )
        self.ranks = SimpleNamespace(rank=0)
        self.pairs = []
        self.prompts = []

    def score_details(self, pairs):
        self.pairs = pairs
        return [Score(self.logprob(*pair), len(pair[1].split()), False, "long" in pair[0]) for pair in pairs]

    def generate_details(self, prompts, *, samples, **settings):
        self.prompts = list(prompts)
        self.settings = settings
        texts = [[self.complete(prompt, sample) for sample in range(samples)] for prompt in prompts]
        return [
            [Completion(text, text.endswith("..."), "long" in prompt) for text in prompt_texts]
            for prompt, prompt_texts in zip(prompts, texts, strict=True)
        ]


def run_and_grade(task, lm):
    task.prepare(lm)
    return task.grade(task.run(lm))
