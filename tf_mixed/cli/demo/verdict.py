"""Says in plain words what the demo's runs show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tf_mixed.cli.demo.examples import Example
from tf_mixed.cli.demo.training import AUTOCAST, FLOAT32, STOCK, Method, Score

_TIE = 0.02  # about the sampling error of 500 held-out examples
_LEARNED = 0.5


def _harmed(outcomes: Mapping[Method, Score]) -> list[Method]:
    return [
        method for method, found in outcomes.items() if found.right < outcomes[FLOAT32].right - _TIE
    ]


def of_one(example: Example, outcomes: Mapping[Method, Score]) -> str:
    full, stock, harmed = outcomes[FLOAT32].right, outcomes[STOCK], _harmed(outcomes)
    if full < _LEARNED:
        return f"Even float32 gets only {full:.1%} right. Run more --steps to compare."
    if not harmed:
        return f"All tie: none is over {100 * _TIE:.0f} points below float32. Stock Keras will do."
    said = []
    if STOCK in harmed:
        how = "with a finite loss" if math.isfinite(stock.loss) else "with a loss of NaN"
        said.append(f"Stock float16 goes wrong, {how} and {stock.skipped} steps skipped:")
        said += [f"{stock.right:.1%} right, against {full:.1%} in float32.", example.trap]
    for method in outcomes:
        if method not in (FLOAT32, STOCK):
            result = "falls short, with" if method in harmed else "gives float32's result,"
            said.append(f"{method.name} {result} {outcomes[method].right:.1%}.")
    return " ".join(filter(None, said))


def of_all(results: Sequence[Mapping[Method, Score]]) -> str:
    judged = [_harmed(outcomes) for outcomes in results if outcomes[FLOAT32].right >= _LEARNED]
    if not judged:
        return "No verdict: the runs were too short."
    broken = [harmed for harmed in judged if STOCK in harmed]
    text = f"Verdict: stock float16 went wrong on {len(broken)} of {len(judged)} models."
    if cured := sum(AUTOCAST not in harmed for harmed in broken):
        text += f" One line mended {cured} of them:\n\n    model = tf_mixed.autocast(model)"
    return text
