"""Mean average precision at an overlap of one half, interpolated at every recall."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from course.vision import boxes


class Tally(NamedTuple):
    classes: np.ndarray  # of the true objects
    detections: np.ndarray  # rows of class, confidence, and whether it found a new object


def tally(objects: np.ndarray, detections: list[np.ndarray]) -> Tally:
    rows = []
    for true, found in zip(objects, detections, strict=True):
        overlap = boxes.overlaps(found, true).numpy() * (found[:, 4, None] == true[:, 4])
        taken = set()
        for detection, row in zip(found, overlap, strict=True):
            is_hit = row.max() >= 0.5 and row.argmax() not in taken
            if is_hit:
                taken.add(row.argmax())
            rows.append((*detection[4:], is_hit))
    return Tally(objects[objects[..., 4] > 0, 4], np.reshape(rows, (-1, 3)))


def mean(tallies: list[Tally]) -> float:
    classes, detections = map(np.concatenate, zip(*tallies, strict=True))
    detections = detections[np.argsort(-detections[:, 1], kind="stable")]
    averages = []
    for label, count in zip(*np.unique(classes, return_counts=True), strict=True):
        hits = detections[detections[:, 0] == label, 2]
        precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        averages.append(np.sum(best_from_here * hits) / count)
    return float(np.mean(averages)) if averages else 0.0
