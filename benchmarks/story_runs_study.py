"""Prints the verdicts for three runs of a small story model that differ only in their learning-rate schedule.

    EVALCALLBACKS_DATA=data python -m benchmarks.story_runs_study

For each run: the final verdict on accuracy, the first stop based on accuracy alone, and the first stop of the plateau
policy, which also uses bits per byte as a proxy metric.
"""

from benchmarks.recorded_curves import SCHEDULES, replay_story_run
from evalcallbacks.training.policies import decide_plateau_stop

LAST_STEP = 12_000
TAG = "stories/accuracy"


def main() -> None:
    print("| Schedule | Verdict at step 12,000 | Stop on accuracy | Stop by the plateau policy |\n|---|---|---|---|")
    for schedule in SCHEDULES:
        accuracy_stops = []
        policy_stops = []
        for step, curves in replay_story_run(schedule):
            verdict = curves[TAG].get_verdict(LAST_STEP)
            accuracy_stops += [step] * verdict.stop
            policy_stops += [step] * decide_plateau_stop(curves, [TAG], last_step=LAST_STEP).stop
        print(f"| {schedule} | {verdict.sentence()} | {accuracy_stops[0]:,} | {policy_stops[0]:,} |")


if __name__ == "__main__":
    main()
