"""What Slicer's application adds to its core: a scene with its logics, loading and saving, and dialogs.

Importing this sets them up, so that a scripted module can be imported next.
"""

import hashlib
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import numpy as np
import SimpleITK as sitk
import widgets
from widgets import Inert, Widget

import slicer

LOGICS = {
    "Colors": slicer.vtkSlicerColorLogic,
    "Data": slicer.vtkSlicerDataModuleLogic,
    "Volumes": slicer.vtkSlicerVolumesLogic,
    "SubjectHierarchy": slicer.vtkSlicerSubjectHierarchyModuleLogic,
    "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic,
    "Markups": slicer.vtkSlicerMarkupsLogic,
    "Models": slicer.vtkSlicerModelsLogic,
}
SINGLE_FILE = 4
# What the annotator has been shown, as (kind, text, details).
DIALOGS = []


def _start_core():
    scene, application, modules = slicer.vtkMRMLScene(), slicer.vtkSlicerApplicationLogic(), SimpleNamespace()
    application.SetMRMLScene(scene)
    for name, kind in LOGICS.items():
        logic = kind()
        logic.SetMRMLApplicationLogic(application)
        logic.SetMRMLScene(scene)
        application.SetModuleLogic(name, logic)
        setattr(modules, name.lower(), SimpleNamespace(logic=lambda logic=logic: logic))
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    for name, orientation in (("Red", "Axial"), ("Yellow", "Sagittal"), ("Green", "Coronal")):
        view = scene.CreateNodeByClass("vtkMRMLSliceNode")
        view.UnRegister(None)
        view.SetLayoutName(name)
        view.SetOrientation(orientation)
        view.SetDefaultOrientation(orientation)
        scene.AddNode(view)
    slicer.mrmlScene, slicer.modules, slicer.app = scene, modules, Inert()
    slicer.app.applicationLogic = lambda: application


def load_volume(path, properties=None):
    name = (properties or {}).get("name", Path(path).name.partition(".")[0])
    if not (node := slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, SINGLE_FILE)):
        raise RuntimeError(f"Failed to load node from file: {path}")
    return node


def load_segmentation(path, _properties=None):
    return slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(path), False)


def save_node(node, path, _properties=None):
    node.AddDefaultStorageNode(str(path))
    storage = node.GetStorageNode()
    storage.SetFileName(str(path))
    return bool(storage.WriteData(node))


def push_volume(image, _target, className):
    node = slicer.mrmlScene.AddNewNodeByClass(className)
    to_lps = np.eye(4)
    to_lps[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    to_lps[:3, 3] = image.GetOrigin()
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(np.diag([-1, -1, 1, 1]) @ to_lps))
    slicer.util.updateVolumeFromArray(node, sitk.GetArrayFromImage(image))
    node.CreateDefaultDisplayNodes()
    return node


class SampleDataLogic:
    def downloadFromURL(self, nodeNames, fileNames, uris, checksums):
        """Downloads with no token, as Slicer does."""
        content = build_opener(ProxyHandler({})).open(uris).read()
        assert checksums == f"SHA256:{hashlib.sha256(content).hexdigest()}"
        path = Path(tempfile.mkdtemp(), fileNames)
        path.write_bytes(content)
        return [load_volume(path, {"name": nodeNames})]


class ScriptedLoadableModuleWidget:
    def __init__(self, parent=None):
        self.parent, self.layout = SimpleNamespace(isEntered=True), Inert()

    def setup(self):
        pass

    def resourcePath(self, name):
        return str(Path(sys.modules[type(self).__module__].__file__).with_name("Resources") / name)


class ScriptedLoadableModuleLogic:
    def getParameterNode(self):
        if not (node := slicer.mrmlScene.GetSingletonNode("Module", "vtkMRMLScriptedModuleNode")):
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag("Module")
            slicer.mrmlScene.AddNode(node)
        return node


def _dialog(kind):
    def show(text, *_, detailedText="", **__):
        DIALOGS.append((kind, text, detailedText))
        return True

    return show


_start_core()
slicer.qMRMLSegmentEditorWidget = Widget
slicer.qSlicerMarkupsPlaceWidget = widgets.PlaceWidget
vars(slicer.util).update(
    loadVolume=load_volume,
    loadSegmentation=load_segmentation,
    saveNode=save_node,
    loadUI=widgets.load_ui,
    childWidgetVariables=lambda form: form.named,
    tempDirectory=lambda key="": tempfile.mkdtemp(prefix=key),
    createProgressDialog=Inert,
    setSliceViewerLayers=Inert(),
    WaitCursor=nullcontext,
    errorDisplay=_dialog("error"),
    warningDisplay=_dialog("warning"),
    infoDisplay=_dialog("info"),
    confirmOkCancelDisplay=_dialog("question"),
)
_bases = {
    "ScriptedLoadableModule": Inert,
    "ScriptedLoadableModuleTest": Inert,
    "ScriptedLoadableModuleWidget": ScriptedLoadableModuleWidget,
    "ScriptedLoadableModuleLogic": ScriptedLoadableModuleLogic,
}
sys.modules.update(
    {
        "qt": widgets.qt,
        "ctk": widgets.ctk,
        "SampleData": SimpleNamespace(SampleDataLogic=SampleDataLogic),
        "sitkUtils": SimpleNamespace(PushVolumeToSlicer=push_volume),
        "vtkSegmentationCore": slicer,
        "slicer.i18n": SimpleNamespace(tr=str, translate=lambda _context, text: text),
        "slicer.ScriptedLoadableModule": SimpleNamespace(__all__=list(_bases), **_bases),
    }
)
