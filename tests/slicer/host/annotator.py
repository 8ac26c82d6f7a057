"""What a person does in Slicer, whichever module is open. Masks are indexed (i, j, k), as Slicer counts voxels."""

import numpy as np
import vtk
from application import DIALOGS
from vtk.util.numpy_support import vtk_to_numpy
from widgets import Timer

import slicer


class Refused(Exception):
    """Slicer showed an error."""


class Annotator:
    """Subclasses give `volume`, `segmentation_node`, `editor_node` and `ui`."""

    def press(self, button):
        """Gives the dialogs that followed."""
        return self._watched(getattr(self.ui, button).click)

    def _watched(self, action):
        DIALOGS.clear()
        action()
        while Timer.due:
            Timer.due.pop(0)()
        for kind, text, details in DIALOGS:
            if kind in ("error", "warning"):
                raise Refused(f"{text}\n{details}")
        return list(DIALOGS)

    def affine(self, volume=None):
        matrix = vtk.vtkMatrix4x4()
        (volume or self.volume).GetIJKToRASMatrix(matrix)
        return slicer.util.arrayFromVTKMatrix(matrix)

    def scan(self):
        return slicer.util.arrayFromVolume(self.volume).T.copy()

    def _segmentation(self):
        return self.segmentation_node.GetSegmentation()

    def _id(self, name):
        return self._segmentation().GetSegmentIdBySegmentName(name)

    def names(self):
        return [self._segmentation().GetSegment(one).GetName() for one in self._segmentation().GetSegmentIDs()]

    def segment(self, name):
        found = slicer.util.arrayFromSegmentBinaryLabelmap(self.segmentation_node, self._id(name), self.volume)
        return found.T > 0

    def classes(self, values):
        """The segments as one label. They must not overlap."""
        masks = {name: self.segment(name) for name in values}
        assert sum(masks.values()).max() <= 1, "The segments overlap."
        return sum(mask * np.uint8(values[name]) for name, mask in masks.items())

    def overlapping(self):
        return self.editor_node.GetOverwriteMode() == slicer.vtkMRMLSegmentEditorNode.OverwriteNone

    def allow_overlap(self):
        self.editor_node.SetOverwriteMode(slicer.vtkMRMLSegmentEditorNode.OverwriteNone)

    def paint(self, name, where, erase=False):
        """Uses the Segment Editor's brush or eraser on a mask or a box."""
        editor = slicer.vtkSlicerSegmentEditorLogic()
        editor.SetMRMLApplicationLogic(slicer.app.applicationLogic())
        editor.SetMRMLScene(slicer.mrmlScene)
        editor.SetSegmentEditorNode(self.editor_node)
        editor.SetSegmentationNode(self.segmentation_node)
        editor.SetSourceVolumeNode(self.volume)
        editor.SetCurrentSegmentID(self._id(name))
        editor.ResetModifierLabelmapToDefault()
        stroke = editor.GetModifierLabelmap()
        voxels = vtk_to_numpy(stroke.GetPointData().GetScalars())
        # Rounding may have added a plane at either end.
        shape, starts = self.volume.GetImageData().GetDimensions(), stroke.GetExtent()[::2]
        on_scan = tuple(slice(-start, size - start) for start, size in zip(starts, shape, strict=True))
        voxels.reshape(stroke.GetDimensions(), order="F")[on_scan][where] = 1
        stroke.Modified()
        mode = editor.ModificationModeRemove if erase else editor.ModificationModeAdd
        editor.ModifySegmentByLabelmap(self.segmentation_node, self._id(name), stroke, mode, False, False)

    def add_segment(self, name):
        """The Segment Editor makes up the id, which renaming leaves."""
        self._segmentation().GetSegment(self._segmentation().AddEmptySegment()).SetName(name)

    def delete_segment(self, name):
        self._segmentation().RemoveSegment(self._id(name))

    def rename_segment(self, name, new_name):
        self._segmentation().GetSegment(self._id(name)).SetName(new_name)

    def _place(self, points, voxel):
        points.GetDisplayNode().SetActiveControlPoint(points.GetNumberOfControlPoints())
        return self._watched(lambda: points.AddControlPoint((self.affine() @ [*voxel, 1])[:3].tolist()))

    def open_segmentation(self, path):
        """Gives each segment of a file as Slicer loads it: its colour and its voxels."""
        node = slicer.util.loadSegmentation(path)
        segmentation = node.GetSegmentation()
        return {
            segmentation.GetSegment(one).GetName(): (
                segmentation.GetSegment(one).GetColor(),
                slicer.util.arrayFromSegmentBinaryLabelmap(node, one, self.volume).T > 0,
            )
            for one in segmentation.GetSegmentIDs()
        }
