"""What a study's figures allow one to say."""

import math
from typing import Any

from ..study.recipe import DEFAULTS
from ..study.runs import Run
from .statistics import HIGHER, LOWER, UNCLEAR, detectable, seeds_needed

# Under this AP a model has hardly begun to detect, and a loss's lead says nothing about trained models.
LEAST_AP = 5.0
TOO_LOW, UNEQUAL = "AP too low to tell", "trained unequally"


def deviations(run: Run, conditions: dict[str, Any]) -> dict[str, Any]:
    """Where the training was not the one that was asked for."""
    asked = {name: run.recipe["training"].get(name, DEFAULTS[name]) for name in ("epochs", "batch", "cache")}
    asked["cache"] = asked["cache"] or "off"
    return {name: conditions[name] for name in asked if conditions[name] != asked[name]}


def withheld(figure: dict[str, Any], baseline: dict[str, Any], equal: bool) -> str | None:
    """The reason, if any, why an arm's interval must not be read as a verdict."""
    return TOO_LOW if max(figure["mean"], baseline["mean"]) < LEAST_AP else None if equal else UNEQUAL


def sensitivity(figures: dict[str, dict[str, Any]], seeds: int) -> dict[str, Any] | None:
    """What these seeds could show, from the scatter of all arms' differences. `figures` leaves out the baseline."""
    variances = [figure["difference_sd"] ** 2 for figure in figures.values() if figure["difference_sd"]]
    if not variances:
        return None
    sd, comparisons = math.sqrt(sum(variances) / len(variances)), len(figures)
    return {
        "difference_sd": sd,
        "detectable": detectable(sd, seeds, comparisons),
        "seeds_for_one_point": seeds_needed(1.0, sd, comparisons),
    }


def answer(baseline: str, figures: dict[str, dict[str, Any]], seeds: int, reach: dict[str, Any] | None) -> str:
    """A sentence or two. `figures` holds each arm's overall AP, the baseline's too."""
    others = {name: figure for name, figure in figures.items() if name != baseline}
    verdicts, best = {figure["verdict"] for figure in others.values()}, max(f["mean"] for f in figures.values())
    against = f"{baseline} ({figures[baseline]['mean']:.1f} AP)"
    if verdicts == {TOO_LOW}:
        return f"No arm has learned enough to be compared: the best has {best:.1f} AP. Train longer, or from weights."
    if seeds == 1:
        return f"One seed cannot show whether any arm differs from {against}. Run it again with more seeds."

    def listed(verdict: str) -> str:
        chosen = sorted(
            (name for name in others if others[name]["verdict"] == verdict), key=lambda n: -others[n]["mean"]
        )
        return " and ".join(f"{name} ({others[name]['difference']:+.1f})" for name in chosen)

    unequal = f"no verdict is given on {listed(UNEQUAL)}, since the training was unequal" if UNEQUAL in verdicts else ""
    if verdicts == {UNEQUAL}:
        return f"Against {against}, {unequal}. See the notes under the table."
    if clear := [f"clearly {verdict} with {listed(verdict)}" for verdict in (HIGHER, LOWER) if verdict in verdicts]:
        rest = ["no other arm differs clearly"] * (UNCLEAR in verdicts) + [unequal] * bool(unequal)
        return f"Against {against}, over {seeds} seeds, AP is {'; '.join([', and '.join(clear), *rest])}."
    text = f"No arm differs clearly from {against}{'; ' * bool(unequal)}{unequal}."
    if reach:
        text += (
            f" These {seeds} seeds could have shown a difference of about {reach['detectable']:.1f} AP; one point "
            f"would need {reach['seeds_for_one_point']} seeds."
        )
    return text
