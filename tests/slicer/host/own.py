"""A person using this app's module."""

from collections import Counter
from types import SimpleNamespace

import VesselTumor
from annotator import Annotator
from widgets import SETTINGS

import slicer


class OwnAnnotator(Annotator):
    def __init__(self, url, login=("", "")):
        self.widget = VesselTumor.VesselTumorWidget()
        self.widget.setup()
        self.ui = SimpleNamespace(**self.widget.buttons)
        self.widget.address.text = url
        self.widget.name.text, self.widget.password.text = login
        self.press("Connect")

    def close(self):
        pass

    @property
    def volume(self):
        return self.widget.case.scene.reference

    @property
    def segmentation_node(self):
        return self.widget.case.scene.node

    @property
    def editor_node(self):
        return self.widget.editor_node

    def open_case(self, case=""):
        self.widget.case_id.text = case
        return self.press("Open case")

    def state(self):
        case = self.widget.case
        return SimpleNamespace(
            id=case.id,
            affines={name: self.affine(volume) for name, volume in case.scene.volumes.items()},
            suggested=case.suggested,
            checked=sorted(case.checked),
            shown_slice=case.scene.shown_slice(),
            messages=self.widget.messages.text,
            nodes=Counter(node.GetClassName() for node in slicer.mrmlScene.GetNodes()),
            settings=dict(SETTINGS),
        )

    def click(self, segment, voxel):
        self.widget.click_kind.setCurrentText(VesselTumor.ADD if segment else VesselTumor.REMOVE)
        self.editor_node.SetSelectedSegmentID(self._id(segment or ""))
        self._place(self.widget.points, voxel)

    def import_label(self, path):
        self.widget.label_file.currentPath = str(path)
        self.press("Import label")

    def close_scene(self):
        slicer.mrmlScene.Clear(0)
