"""The result of the saturation analysis: a curve's state and the forecast gain from further training."""

from dataclasses import dataclass, field
from typing import Literal

from evalcallbacks.schema import UNMEASURED, Estimate

DEFAULT_MIN_GAIN = 0.02

State = Literal["too_early", "at_chance", "rising", "saturated", "falling", "too_noisy"]


@dataclass(frozen=True)
class Verdict:
    """The result of `saturation`. A gain is an improvement, so a decreasing loss is `rising`.

    Args:
        state: The curve's classification. `saturated` means that doubling the steps would gain less than `min_gain`.
        since: The first step at which the curve is saturated; None in any other state.
        gain_per_doubling: The forecast gain from doubling the steps.
        stop: Whether to stop early, because the remaining steps are forecast to gain less than `min_gain`.
        gain_left: The forecast gain from the remaining steps, or from doubling the steps if `last_step` is unknown.
        items_needed: For `too_noisy`, the approximate number of items required for a conclusive state.
        min_gain: The threshold for both gains (Lightning's `min_delta`).
        relative: Whether gains are fractions of the score, as for a loss, or absolute differences on a 0-1 scale.
        higher_is_better: False for a loss.
        fitted: `(step, score)` pairs of the fitted curve, in the scores' units, at the steps used in the fit.
    """

    state: State
    since: int | None = None
    gain_per_doubling: Estimate = UNMEASURED
    stop: bool = False
    gain_left: Estimate = UNMEASURED
    items_needed: int | None = None
    min_gain: float = DEFAULT_MIN_GAIN
    relative: bool = False
    higher_is_better: bool = True
    fitted: tuple[tuple[float, float], ...] = field(default=(), repr=False)

    def sentence(self) -> str:
        """Format the verdict as a phrase that follows a tag and its value.

        >>> Verdict("saturated", since=7500, gain_per_doubling=Estimate(0.004, -0.004, 0.012)).sentence()
        'saturated since step 7,500: twice the training adds at most 0.012'
        """
        gain, low, high = (self.format_gain(value) for value in self.gain_per_doubling)
        match self.state:
            case "too_early":
                return "too early to tell: a verdict needs more evaluations"
            case "at_chance":
                return "at chance: the skill has not appeared yet"
            case "saturated":
                upper_bound = self.gain_per_doubling.high
                gain_text = f"about {gain} ({low} to {high})"
                if upper_bound < self.min_gain:
                    gain_text = f"at most {self.format_gain(max(upper_bound, 0.0))}"
                return f"saturated since step {self.since:,}: twice the training adds {gain_text}"
            case "rising":
                word = "rising" if self.higher_is_better else "improving"
                return f"still {word}: twice the training adds about {gain} ({low} to {high})"
            case "falling":
                return f"{'falling' if self.higher_is_better else 'getting worse'}: it is clearly past its best"
            case "too_noisy":
                remedy = f"about {self.items_needed:,} items" if self.items_needed else "more evaluations"
                return f"too noisy to tell: twice the training adds {low} to {high}; {remedy} would settle it"

    def format_gain(self, gain: float) -> str:
        """Format a gain in this verdict's units."""
        return f"{gain:z.1%}" if self.relative else f"{gain:z.3f}"
