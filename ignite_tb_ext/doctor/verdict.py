"""How much a run has learnt, in words."""

import math

from ignite_tb_ext.doctor.series import BLOCK
from ignite_tb_ext.doctor.signals import Signals


def verdict(signals: Signals) -> str:
    """A sentence each on the training and the validation loss, as far as they are known."""
    curve = signals.main_loss()
    if curve is None or math.isnan(curve.level()):
        return "" if curve is None else "The training loss is not finite."
    is_falling = curve.is_falling() if curve.count >= 2 * BLOCK else None
    said = [_sentence("training", curve.level(), signals.chance(), is_falling)]
    for length, series in (signals.validation or {}).items():
        *earlier, loss = (row[1] for row in series)
        is_falling = loss < min(earlier) - 0.01 * abs(loss) if earlier else None
        if signals.is_finite.get(length, True):
            chance = signals.validation_chance.get(length)
            said.append(_sentence("validation", loss, chance, is_falling))
    if not all(signals.is_finite.values()):
        said.append("The validation loss is not finite.")
    return " ".join(said)


def _sentence(split: str, loss: float, chance: float | None, is_falling: bool | None) -> str:
    said = f"The {split} loss is {loss:.3g}"
    if chance is not None:
        share = f"{1 - loss / chance:.0%} below" if loss <= chance else f"{loss / chance:.2f} times"
        share = "below" if loss < 0 else share  # its zero is no perfect score
        said += f", {share} the {chance:.3g} of the best constant prediction"
    if is_falling is not None:
        said += f", and is {'still' if is_falling else 'no longer'} falling"
    return f"{said}."
