"""The saturation plot: a curve with its interval, chance level, fit and saturation step, on a log step axis."""

import io
import textwrap
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from evalcallbacks.reports.terminal import format_estimate
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.utils.text import escape_control_characters, truncate_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: TensorBoard shows the image at about half this width until it is clicked, so the fonts are large.
WIDTH = 670
HEIGHT = 430
DPI = 170
BLUE = "#2563eb"
ORANGE = "#ea580c"
TEAL = "#0f766e"
GREY = "#475569"
_TEXT_STYLE: dict[str, Any] = {"fontsize": 8, "parse_math": False, "usetex": False}


def draw_saturation_figure(tag: str, curve: Curve, verdict: Verdict) -> Figure | None:
    """Draw the plot. Return None if there is no finite value after step 0, which a log axis cannot show."""
    from matplotlib.figure import Figure

    steps = np.array(curve.steps)
    (values, lows, highs) = np.array(curve.estimates).reshape(-1, 3).T
    is_trained = steps > 0
    if not np.isfinite(values[is_trained]).any():
        return None
    figure = Figure(figsize=(WIDTH / DPI, HEIGHT / DPI), dpi=DPI, facecolor="white")
    axes = figure.add_axes((0.1, 0.085, 0.875, 0.67), facecolor="white")
    axes.fill_between(steps[is_trained], lows[is_trained], highs[is_trained], color=BLUE, alpha=0.16, linewidth=0)
    axes.plot(steps[is_trained], values[is_trained], "o-", color=BLUE, markersize=2.4, linewidth=1.1)
    if verdict.fitted:
        axes.plot(*np.array(verdict.fitted).T, color=ORANGE, linewidth=1.6, label="fit")
    if curve.metric.chance is not None:
        axes.axhline(curve.metric.chance, color=GREY, linestyle=":", linewidth=1.1, label="chance")
    if not is_trained[0] and _should_plot_step_zero(curve):
        axes.axhline(values[0], color=BLUE, linestyle=":", linewidth=1.1, label="step 0")
    if verdict.since:
        axes.axvline(verdict.since, color=TEAL, linestyle="--", linewidth=1.2, label="saturated")
        axes.axvspan(verdict.since, curve.steps[-1], color=TEAL, alpha=0.07, linewidth=0)
    _style_axes(axes, decades=np.log10(steps[-1] / steps[is_trained][0]))
    label = truncate_text(escape_control_characters(tag), 26, keep_end=True)
    title = f"{label}  {format_estimate(curve.estimates[-1])}"
    figure.text(0.02, 0.975, title, va="top", weight="bold", color="black", **_TEXT_STYLE)
    figure.text(0.02, 0.9, textwrap.fill(verdict.sentence(), 64), va="top", color=GREY, **_TEXT_STYLE)
    return figure


def render_png(figure: Figure) -> bytes:
    """Render the figure as PNG with the Agg backend."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A task name can use any Unicode script.
        FigureCanvasAgg(figure).print_png(buffer)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def _should_plot_step_zero(curve: Curve) -> bool:
    """Show step 0 for a fine-tuned model. An untrained one starts at chance, or at a loss that distorts the axis."""
    start = curve.estimates[0]
    chance = curve.metric.chance
    if curve.metric.higher_is_better:
        return chance is None or start.low > chance
    return start.value <= 1.5 * curve.estimates[-1].value


def _style_axes(axes: Any, decades: float) -> None:
    from matplotlib import ticker

    axes.set_xscale("log")
    log_locator = ticker.LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,))
    axes.xaxis.set(
        major_locator=log_locator if decades > 0.8 else ticker.MaxNLocator(5, integer=True),
        major_formatter=ticker.EngFormatter(sep="", usetex=False),
        minor_locator=ticker.NullLocator(),
    )
    axes.yaxis.set_major_locator(ticker.MaxNLocator(7, steps=(1, 2, 5, 10)))
    axes.tick_params(labelsize=_TEXT_STYLE["fontsize"], colors=GREY, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.grid(color="#e2e8f0", linewidth=0.6)
    axes.set_axisbelow(True)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=7.5, frameon=False, labelcolor="linecolor", handlelength=1.4, labelspacing=0.2, loc="best")
