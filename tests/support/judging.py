"""Runs a judge on scripted completions."""

from tests.support.scripted_model import ScriptedModel, run_and_grade


def build_prompts(count):
    return [f"Story {index} begins." for index in range(count)]


def get_prompt_index(prompt):
    return int(prompt.split()[1])


def start_judge(judge, directory=None, evaluation_count=None):
    judge.begin(directory, evaluation_count)
    return judge


def run_judge(judge, complete=lambda index: f" It ends {index}.", step=0):
    """Grade one evaluation in which `complete(index)` is the completion of each prompt."""
    lm = ScriptedModel(complete=lambda prompt, _: complete(get_prompt_index(prompt)))
    lm.step = step
    return run_and_grade(judge, lm)


def get_warning_kinds(result):
    """Return the prefix of each warning, such as "Drift"."""
    return {warning.partition(":")[0] for warning in result.warnings}
