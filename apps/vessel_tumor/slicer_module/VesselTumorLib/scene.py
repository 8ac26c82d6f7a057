"""One case in Slicer's scene: its sequences, and one segmentation whose segments go by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import vtk

import slicer
from VesselTumorLib.connection import Problem

# A view lies along the scan's slices if it climbs less than this many slices a millimetre.
LEVEL = 1e-3


class CaseScene:
    def __init__(self, case_id: str, files: Mapping[str, Path]) -> None:
        """Load each sequence's file. The label lies on the first one's grid."""
        self.volumes = {
            sequence: slicer.util.loadVolume(str(path), {"name": f"{case_id} {sequence}", "singleFile": True})
            for sequence, path in files.items()
        }
        self.reference = next(iter(self.volumes.values()))
        self.node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", f"{case_id} label")
        self.node.CreateDefaultDisplayNodes()
        self.node.SetReferenceImageGeometryParameterFromVolumeNode(self.reference)
        for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
            view.RotateToVolumePlane(self.reference)

    @property
    def is_open(self) -> bool:
        return all(slicer.mrmlScene.IsNodePresent(node) for node in (self.node, self.reference))

    def close(self) -> None:
        for node in (self.node, *self.volumes.values()):
            if slicer.mrmlScene.IsNodePresent(node):
                slicer.mrmlScene.RemoveNode(node)

    def add_segments(self, names: Iterable[str]) -> None:
        for name in names:
            self._segment_id(name)

    def _segment_id(self, name: str, colour: tuple[float, ...] | None = None) -> str:
        """Return the id of the segment with this name, which is added if there is none."""
        segmentation = self.node.GetSegmentation()
        return segmentation.GetSegmentIdBySegmentName(name) or segmentation.AddEmptySegment("", name, colour)

    def show(self, file: Path) -> None:
        """Replace the label with a .seg.nrrd's, segment by segment of the same name."""
        loaded = slicer.util.loadSegmentation(str(file))
        try:
            ids = [self._segment_id(segment.GetName(), segment.GetColor()) for segment in _segments_of(loaded)]
            segmentation = self.node.GetSegmentation()
            for segment_id in segmentation.GetSegmentIDs():
                segmentation.ClearSegment(segment_id)
            with self._label_map(loaded) as label_map:
                _logic().ImportLabelmapToSegmentationNode(label_map, self.node, _string_array(ids))
        finally:
            slicer.mrmlScene.RemoveNode(loaded)

    def has_overlaps(self) -> bool:
        segmentation = self.node.GetSegmentation()
        segmentation.CollapseBinaryLabelmaps(False)
        return bool(segmentation.GetNumberOfLayers() > 1)

    def save(self, file: Path) -> list[dict[str, str]]:
        """Write the label with one value a voxel, and return the values' names as the server takes them."""
        if self.has_overlaps():
            raise Problem("Segments overlap. Subtract the false one's part with Logical operators.")
        # The server gives this name no value, so the later segments would take each other's names.
        if "background" in self.names():
            raise Problem("Delete the segment background: whatever is left unpainted is background.")
        with self._label_map(self.node) as label_map:
            if not slicer.util.saveNode(label_map, str(file)):
                raise Problem(f"Slicer could not write {file}.")
        return [{"name": segment.GetName()} for segment in _segments_of(self.node)]

    def voxels(self) -> np.ndarray:
        """Return the label by slice, row and column, with each segment's position as its value."""
        with self._label_map(self.node) as label_map:
            return np.array(slicer.util.arrayFromVolume(label_map))

    def names(self) -> list[str]:
        return [segment.GetName() for segment in _segments_of(self.node)]

    @contextmanager
    def _label_map(self, node: Any) -> Iterator[Any]:
        label_map = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
        try:
            ids = _string_array(node.GetSegmentation().GetSegmentIDs())
            if not _logic().ExportSegmentsToLabelmapNode(node, ids, label_map, self.reference):
                raise Problem("Slicer could not merge the segments. Is there any?")
            yield label_map
        finally:
            # Each export makes a colour table of its own.
            display = label_map.GetDisplayNode()
            if display and (colours := display.GetColorNode()) and not colours.GetSingletonTag():
                slicer.mrmlScene.RemoveNode(colours)
            slicer.mrmlScene.RemoveNode(label_map)

    def _to_voxels(self) -> np.ndarray:
        matrix = vtk.vtkMatrix4x4()
        self.reference.GetRASToIJKMatrix(matrix)
        return np.array(slicer.util.arrayFromVTKMatrix(matrix))

    def voxel_at(self, position: Iterable[float]) -> list[int]:
        return [round(index) for index in (self._to_voxels() @ [*position, 1])[:3]]

    def _view_along_slices(self) -> Any:
        for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
            view_to_voxels = self._to_voxels() @ slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())
            if np.abs(view_to_voxels[2, :2]).max() < LEVEL:
                return view
        raise Problem("No view lies along the scan's slices. Use Rotate to volume plane in a view's menu.")

    def shown_slice(self) -> int:
        view_to_world = slicer.util.arrayFromVTKMatrix(self._view_along_slices().GetSliceToRAS())
        return self.voxel_at(view_to_world[:3, 3])[2]

    def show_slice(self, index: int) -> None:
        position = np.linalg.inv(self._to_voxels()) @ [0, 0, index, 1]
        self._view_along_slices().JumpSliceByOffsetting(*position[:3])


def _logic() -> Any:
    return slicer.modules.segmentations.logic()


def _segments_of(node: Any) -> list[Any]:
    segmentation = node.GetSegmentation()
    return [segmentation.GetSegment(segment_id) for segment_id in segmentation.GetSegmentIDs()]


def _string_array(texts: Iterable[str]) -> Any:
    array = vtk.vtkStringArray()
    for text in texts:
        array.InsertNextValue(text)
    return array
