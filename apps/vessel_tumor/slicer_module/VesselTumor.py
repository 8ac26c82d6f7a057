"""A 3D Slicer module for labelling with a vessel-tumor server. This is its panel; the logic is in VesselTumorLib."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctk
import qt
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleWidget
from VesselTumorLib.connection import Connection, Problem
from VesselTumorLib.labelling import OpenCase, take_case, training_verdicts

import slicer

ADDRESS_SETTING, NAME_SETTING = "VesselTumor/address", "VesselTumor/name"
ADD, REMOVE = "adds to the selected segment", "removes"


class VesselTumor(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        parent.title, parent.categories = "Vessel Tumor", ["Segmentation"]
        parent.helpText = "Label cases of a vessel-tumor server. Research software, not a medical device."


class VesselTumorWidget(ScriptedLoadableModuleWidget):
    def setup(self) -> None:
        super().setup()
        self.connection: Connection | None = None
        self.case: OpenCase | None = None
        self.points: Any = None
        self.buttons: dict[str, Any] = {}
        self._form = qt.QFormLayout()
        self.layout.addLayout(self._form)

        self.address = self._row("Server", qt.QLineEdit(slicer.util.settingsValue(ADDRESS_SETTING, "")))
        self.name = self._row("Name", qt.QLineEdit(slicer.util.settingsValue(NAME_SETTING, "")))
        self.password = self._row("Password", qt.QLineEdit())
        self.password.echoMode = qt.QLineEdit.Password
        self._buttons({"Connect": self._connect, "Training verdict": self._show_verdicts})
        self.case_id = self._row("Case (empty for the next)", qt.QLineEdit())
        self._buttons({"Open case": lambda: self._open(skip=False), "Skip case": lambda: self._open(skip=True)})
        self.sequence = self._row("Sequence", qt.QComboBox())
        self.sequence.connect("currentIndexChanged(int)", lambda _index: self._show_sequence())
        self.slices = self._row("Slices", qt.QLabel())
        self.slices.wordWrap = True
        self._buttons({"Next slice": self._on_case(OpenCase.show_next_slice)})
        self._buttons({"Checked": self._on_case(OpenCase.toggle_shown_slice)})
        self.click_kind = self._row("A click", qt.QComboBox())
        self.click_kind.addItems([ADD, REMOVE])
        self.placer = self._row("Click in a view", slicer.qSlicerMarkupsPlaceWidget())
        self.placer.setMRMLScene(slicer.mrmlScene)
        self.label_file = self._row("Label file", ctk.ctkPathLineEdit())
        self._buttons({"Import label": self._on_case(self._import_label)})
        self._buttons(
            {
                "Submit checked slices": self._on_case(OpenCase.submit_checked),
                "Submit whole scan": self._on_case(OpenCase.submit_whole),
            }
        )
        self.messages = self._row("Notices", qt.QPlainTextEdit())
        self.messages.readOnly = True
        self.editor = slicer.qMRMLSegmentEditorWidget()
        self.editor.setMRMLScene(slicer.mrmlScene)
        self.editor.setSegmentationNodeSelectorVisible(False)
        self.editor_node: Any = None
        self.layout.addWidget(self.editor)

    def enter(self) -> None:
        self.editor.installKeyboardShortcuts()

    def exit(self) -> None:
        """Put the brush down, or it would go on painting the label from other modules."""
        self.editor.setActiveEffect(None)
        self.editor.uninstallKeyboardShortcuts()
        self.editor.removeViewObservations()

    def _row(self, title: str, widget: Any) -> Any:
        self._form.addRow(title, widget)
        return widget

    def _buttons(self, actions: dict[str, Callable[[], None]]) -> None:
        row = qt.QHBoxLayout()
        for title, action in actions.items():
            self.buttons[title] = button = qt.QPushButton(title)
            button.connect("clicked(bool)", lambda _checked, action=action: self._run(action))
            row.addWidget(button)
        self._form.addRow(row)

    def _run(self, action: Callable[[], None]) -> None:
        """Do what was asked, and show its problem or the case's new state."""
        try:
            with slicer.util.WaitCursor():
                action()
        except Problem as problem:
            slicer.util.errorDisplay(str(problem))
        if self.case:
            self.slices.setText(self.case.describe_slices())
            self.messages.setPlainText("\n".join(reversed(self.case.messages)))

    def _on_case(self, action: Callable[[OpenCase], None]) -> Callable[[], None]:
        def on_open_case() -> None:
            if not (self.case and self.case.scene.is_open):
                raise Problem("Open a case first.")
            action(self.case)

        return on_open_case

    def _connected(self) -> Connection:
        if not self.connection:
            raise Problem("Connect to a server first.")
        return self.connection

    def _connect(self) -> None:
        self.connection = Connection(self.address.text, self.name.text, self.password.text)
        if self.case and self.case.connection.server == self.connection.server:
            self.case.connection = self.connection
        self.password.text = ""
        settings = qt.QSettings()
        settings.setValue(ADDRESS_SETTING, self.connection.server)
        settings.setValue(NAME_SETTING, self.name.text)
        self.messages.setPlainText("Connected.")

    def _show_verdicts(self) -> None:
        slicer.util.infoDisplay("\n\n".join(training_verdicts(self._connected())))

    def _open(self, *, skip: bool) -> None:
        connection, last = self._connected(), self.case
        question = "The open case has work that is not submitted. Discard it?"
        if last and last.has_unsaved_work() and not slicer.util.confirmOkCancelDisplay(question):
            return
        self.case = take_case(connection, self.case_id.text, skip=skip)
        self.case_id.text = ""
        if last:
            last.scene.close()
        self._add_tools()
        self.editor.setSegmentationNode(self.case.scene.node)
        self.sequence.clear()
        self.sequence.addItems(list(self.case.scene.volumes))

    def _add_tools(self) -> None:
        """Give the editor and the clicks new nodes: closing the scene removes them. The brush then overwrites."""
        for node in (self.editor_node, self.points):
            if node and slicer.mrmlScene.IsNodePresent(node):
                slicer.mrmlScene.RemoveNode(node)
        self.editor_node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentEditorNode")
        self.editor.setMRMLSegmentEditorNode(self.editor_node)
        self.points = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Click")
        self.points.CreateDefaultDisplayNodes()
        # Later, since Slicer is still placing the point that the click removes.
        self.points.AddObserver(
            slicer.vtkMRMLMarkupsNode.PointPositionDefinedEvent,
            lambda *_: qt.QTimer.singleShot(0, lambda: self._run(self._on_case(self._click))),
        )
        self.placer.setCurrentNode(self.points)

    def _show_sequence(self) -> None:
        if self.case and (volume := self.case.scene.volumes.get(self.sequence.currentText)):
            self.editor.setSourceVolumeNode(volume)
            slicer.util.setSliceViewerLayers(background=volume)

    def _click(self, case: OpenCase) -> None:
        position = list(self.points.GetNthControlPointPosition(0))
        self.points.RemoveNthControlPoint(0)
        selected = case.scene.node.GetSegmentation().GetSegment(self.editor_node.GetSelectedSegmentID() or "")
        adds = self.click_kind.currentText == ADD
        if adds and not selected:
            raise Problem("Select a segment first.")
        self.editor.saveStateForUndo()
        case.click(position, selected.GetName() if adds else None)

    def _import_label(self, case: OpenCase) -> None:
        self.editor.saveStateForUndo()
        case.import_label(Path(self.label_file.currentPath))
