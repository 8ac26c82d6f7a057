"""Laying one visit's head on another's."""

from collections.abc import Iterator

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.preprocessing.raw_study import LARGEST_BRAIN_ML, without_skull
from vessel_tumor.preprocessing.registration import Fit, WorkingImage, register
from vessel_tumor.preprocessing.skull import SequenceProfile
from vessel_tumor.reporting.findings import Findings


def register_visits(earlier: Findings, later: Findings) -> Fit | None:
    """Return the rigid motion from the earlier mask's world to the later one's, or None if they are not one head."""
    fits = (register_sequences(earlier, own, later, other) for own, other in _sequence_pairs(earlier, later))
    return next(filter(None, fits), None)


def register_sequences(first: Findings, first_sequence: str, second: Findings, second_sequence: str) -> Fit | None:
    """Return the rigid motion from the first mask's world to the second's, as one sequence of each shows it."""
    scans = _in_masks_world(first, first_sequence), _in_masks_world(second, second_sequence)
    profiles = [SequenceProfile(scan) for scan in scans]
    fixed, moving = (WorkingImage.of(profile, profile.has_skull(LARGEST_BRAIN_ML)) for profile in profiles)
    if fixed.has_skull and not moving.has_skull:
        fixed = without_skull(fixed, first_sequence)
    elif moving.has_skull and not fixed.has_skull:
        moving = without_skull(moving, second_sequence)
    return register(fixed, moving)


def _sequence_pairs(earlier: Findings, later: Findings) -> Iterator[tuple[str, str]]:
    """Yield the sequences to try: each that both visits have or, if they share none, the masks' own."""
    shared = shared_sequences(earlier, later)
    yield from ((name, name) for name in shared)
    if not shared:
        yield earlier.view.sequence, later.view.sequence


def shared_sequences(first: Findings, *others: Findings) -> list[str]:
    """List the sequences that every visit has, with that of the first one's mask in front."""
    names = dict.fromkeys((first.view.sequence, *first.aligned.volumes))
    return [name for name in names if all(name in other.aligned.volumes for other in others)]


def _in_masks_world(visit: Findings, name: str) -> Volume:
    """Return a sequence where the mask lies: the head may have moved between a visit's sequences."""
    return visit.aligned.shown(name, visit.view.sequence)
