"""Decides whether each arm's overall AP differs from the baseline's, and says so in words."""

import math
from collections.abc import Container
from typing import Any

from .statistics import HIGHER, LOWER, UNCLEAR, Values, detectable, seeds_needed, signed, summary

# Below this AP a model has hardly begun to learn, so a lead says nothing about fully trained models.
LEAST_AP = 5.0
TOO_LOW, UNEQUAL = "AP too low to tell", "trained unequally"


def judge(ap: dict[str, Values], unequal: Container[str]) -> dict[str, dict[str, Any]]:
    """Compares each arm's AP by seed with the first arm's. `unequal` names the arms that trained differently."""
    baseline, *others = ap
    figures = {name: summary(ap[name], ap[baseline] if name in others else None, len(others)) for name in ap}
    for name in others:
        if max(figures[name]["mean"], figures[baseline]["mean"]) < LEAST_AP:
            figures[name]["verdict"] = TOO_LOW
        elif name in unequal:
            figures[name]["verdict"] = UNEQUAL
    return figures


def sensitivity(figures: dict[str, dict[str, Any]], seeds: int) -> dict[str, Any] | None:
    """Estimates the smallest difference that these seeds could show. `figures` is the result of `judge`."""
    variances = [figure["difference_sd"] ** 2 for figure in figures.values() if figure.get("difference_sd")]
    if not variances:
        return None
    sd, comparisons = math.sqrt(sum(variances) / len(variances)), len(figures) - 1
    smallest, needed = detectable(sd, seeds, comparisons), seeds_needed(1.0, sd, comparisons)
    return {"difference_sd": sd, "detectable": smallest, "seeds_for_one_point": needed}


def answer(figures: dict[str, dict[str, Any]], seeds: int, ap: str = "AP") -> str:
    """The study's result in a few sentences. `figures` is the result of `judge` on `ap`, such as "mask AP"."""
    (name, baseline), *others = figures.items()
    arms: dict[str, list[str]] = {}  # by verdict, the best first
    for other, figure in sorted(others, key=lambda pair: -pair[1]["mean"]):
        arms.setdefault(figure["verdict"], []).append(f"{other} ({signed(figure['difference'])})")
    against = f"{name} ({baseline['mean']:.1f} {ap})"
    if set(arms) == {TOO_LOW}:
        best = max(figure["mean"] for figure in figures.values())
        return (
            f"No arm has learned enough to compare (best {ap}: {best:.1f}). Train longer, or from pretrained weights."
        )
    if seeds == 1:
        return f"One seed cannot show whether any arm differs from {against}. Run the study again with more seeds."
    sentences = [f"The baseline is {against}, and each arm has {seeds} seeds."]
    ways = [way for way in (HIGHER, LOWER) if way in arms]
    if clear := [f"The {ap} is clearly {way} with {' and '.join(arms[way])}." for way in ways]:
        sentences += [*clear, "No other arm differs clearly."] if UNCLEAR in arms else clear
    elif set(arms) != {UNEQUAL}:
        sentences.append("No arm differs clearly from the baseline.")
        if estimate := sensitivity(figures, seeds):
            sentences.append(f"These seeds could have shown a difference of about {estimate['detectable']:.1f} {ap}.")
            sentences.append(f"A difference of 1 {ap} would need {estimate['seeds_for_one_point']} seeds.")
    if UNEQUAL in arms:
        sentences.append(f"Training was unequal, so {' and '.join(arms[UNEQUAL])} got no verdict: see the notes.")
    return " ".join(sentences)
