"""Plain warnings about one result: a scan unlike the training scans, and a model that is unsure."""

from collections.abc import Iterator
from typing import Literal, TypedDict

from vessel_tumor.imaging.names import titles
from vessel_tumor.learning.appearance import Traits, oddities
from vessel_tumor.workspace.cards import Card

# The expected 1 - Dice from which a mask is a rough guess.
UNSURE = 0.25
DIFFERENCES = {
    "contrast": "the contrast of the {}",
    "grain": "the noise or sharpness of the {}",
    "peaks": "how brightly vessels stand out in the {}",
    "glare": "how much of the {} is bright",
    "agreement": "how the {} compare",
}
MOST_DIFFERENCES = 3


class Notice(TypedDict):
    kind: Literal["unlike", "unchecked", "unsure"]
    text: str


def notices_of(card: Card, traits: Traits, uncertainty: float, *, empty: bool) -> Iterator[Notice]:
    if card.appearance is None:
        text = f"Version {card.id} has no record of how its training scans looked, so this scan was not compared."
        yield Notice(kind="unchecked", text=text)
    elif odd := oddities(traits, card.appearance):
        ways = dict.fromkeys(DIFFERENCES[aspect].format(titles(sequences, " and the ")) for aspect, sequences in odd)
        yield Notice(
            kind="unlike",
            text=f"This scan is unlike those that the model learned from, in {'; '.join([*ways][:MOST_DIFFERENCES])}. "
            "Check that each sequence is what its name says. The result may be wrong.",
        )
    if empty:
        yield Notice(kind="unsure", text="The model marked nothing. That does not show that there is nothing.")
    elif uncertainty >= UNSURE:
        yield Notice(
            kind="unsure",
            text=f"The model is unsure: it expects only about {1 - uncertainty:.0%} overlap with a true outline. "
            "Check the outline before you use any figure.",
        )
