"""The report's charts, as inline SVG. They hold numbers and fixed words, never a user's text."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sightrank.arrays import Array
from sightrank.evaluation import Predictions
from sightrank_training.ctr.training_loop import Check

_COLOURS = {"all": "#1b2030", "old": "#2f54d0", "new": "#d9730d"}
_GREY = "#8b93a7"
_BINS, _MIN_BIN_ROWS = 10, 30


def _chart(height: float = 3.0) -> tuple[Figure, Axes]:
    """A figure as wide as a phone, which the page sets beside others where there is room.

    Its margins are fixed, since fitting them would draw everything twice.
    """
    figure = Figure((3.8, height))
    figure.subplots_adjust(0.19, 0.55 / height, 0.95, 1 - 0.35 / height)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure, axes


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.3g}%"


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def learning(checks: Sequence[Check], best_step: int) -> list[Markup]:
    (loss_figure, loss), (auc_figure, auc) = _chart(), _chart()
    epochs = [check["epoch"] for check in checks]
    loss.plot(epochs, [check["training_loss"] for check in checks], "--", color=_GREY, label="training")
    for group, colour in _COLOURS.items():
        measured = [check["validation"][group] for check in checks]
        if measured[0]["rows"]:
            losses, aucs = np.array([(each["logloss"], each["auc"]) for each in measured], float).T
            loss.plot(epochs, losses, ".-", color=colour, label=f"{group} ads")
            auc.plot(epochs, aucs, ".-", color=colour, label=f"{group} ads")
    for axes, title in ((loss, "Log loss"), (auc, "AUC")):
        axes.axvline(best_step * epochs[0] / checks[0]["step"], color=_GREY, linestyle=":")
        axes.set(title=title, xlabel="epoch")
        axes.margins(y=0.35)  # leaves room for the legend
        axes.legend(frameon=False, loc="upper right", ncols=2, borderpad=0, labelspacing=0.1)
    return [_svg(loss_figure), _svg(auc_figure)]


def reliability_bins(rows: Predictions) -> tuple[Array, Array, Array]:
    """Mean pCTR, click rate and its standard error, for equal numbers of rows in order of pCTR."""
    count = min(_BINS, max(len(rows.pctr) // _MIN_BIN_ROWS, 1))
    bins = rows.pctr.argsort(kind="stable").argsort() * count // len(rows.pctr)
    shown = np.bincount(bins, rows.weight)
    predicted, observed = (np.bincount(bins, rows.weight * each) / shown for each in (rows.pctr, rows.click))
    errors = np.sqrt(np.bincount(bins, (rows.weight * (rows.click - observed[bins])) ** 2)) / shown
    return predicted, observed, errors


def reliability(group: str, rows: Predictions) -> Markup:
    figure, axes = _chart()
    predicted, observed, errors = reliability_bins(rows)
    top = 1.1 * max(predicted.max(), (observed + 2 * errors).max(), 1e-4)
    axes.plot([0, top], [0, top], ":", color=_GREY)
    axes.errorbar(predicted, observed, 2 * errors, fmt=".-", color=_COLOURS[group], elinewidth=0.8)
    axes.set(title=f"{group.capitalize()} ads", xlabel="predicted", ylabel="observed")
    axes.set(xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(_percent))
    return _svg(figure)


def usage(counts: Sequence[Sequence[int]]) -> Markup:
    figure, axes = _chart()
    for place, each in enumerate(counts, start=1):
        label = f"ID {place}: {np.count_nonzero(each)} of {len(each)} used"
        axes.stairs(sorted(each, reverse=True), baseline=None, label=label, linewidth=1.5)
    axes.set(xlabel="codewords, most used first", ylabel="pictures", xlim=0, ylim=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.legend(frameon=False, loc="best", labelspacing=0.1)
    return _svg(figure)


def usm_map(points: Array, pctr: Array) -> Markup:
    figure, axes = _chart(3.4)
    figure.subplots_adjust(0.02, 0.05, 0.9, 0.95)
    dots = axes.scatter(points[:, 0], points[:, 1], 9, pctr, linewidths=0)
    figure.colorbar(dots, label="pCTR", format=FuncFormatter(_percent))
    axes.set_axis_off()
    return _svg(figure)
