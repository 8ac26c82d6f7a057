"""A person using MONAI Label's own module, unmodified."""

import json
import os
from unittest import mock

import MONAILabel
from annotator import Annotator
from widgets import SETTINGS, CheckBox, ComboBox, Dialog, TableItem

import slicer


class StockAnnotator(Annotator):
    def __init__(self, url, login=("", ""), **settings):
        assert url, "The module would fall back on port 8000, which is not the test's."
        MONAILabel.MONAILabelSettingsPanel()
        self.change_settings(serverUrl=url, serverUrlHistory=url, **settings)
        Dialog.login = login
        self.widget = MONAILabel.MONAILabelWidget()
        self.widget.setup()
        self.ui = self.widget.ui
        self.press("fetchServerInfoButton")

    def close(self):
        self.widget.cleanup()

    @property
    def volume(self):
        return self.widget._volumeNode

    @property
    def segmentation_node(self):
        return self.widget._segmentNode

    @property
    def editor_node(self):
        return self.widget.logic.get_segment_editor_node()

    def change_settings(self, **settings):
        SETTINGS.update({f"MONAILabel/{key}": value for key, value in settings.items()})

    def choose(self, box, text):
        box = getattr(self.ui, box)
        box.setCurrentText(text)
        assert box.currentText == text, f"{text} is not on offer."

    def set_options(self, section, name, **options):
        self.choose("optionsSection", section)
        self.choose("optionsName", name)
        table = self.ui.configTable
        rows = {table.item(row, 0).text(): row for row in range(table.rowCount)}
        for key, value in options.items():
            cell = table.cellWidget(rows[key], 1)
            if isinstance(cell, CheckBox):
                cell.setChecked(value)
            elif isinstance(cell, ComboBox):
                cell.setCurrentText(value)
            else:
                table.setItem(rows[key], 1, TableItem(str(value)))

    def next_sample(self, shares_files=False, **options):
        """Gives the sample. Unless it `shares_files` with the server, Slicer has to download the scan."""
        self.set_options("activelearning", "auto", **options)
        exists, own = os.path.exists, os.environ["TMPDIR"]
        with mock.patch("os.path.exists", lambda path: (shares_files or str(path).startswith(own)) and exists(path)):
            self.press("nextSampleButton")
        return self.widget.current_sample

    def load_volume(self, path):
        slicer.util.loadVolume(path)

    def run(self, model, **options):
        self.choose("segmentationModelSelector", model)
        self.set_options("infer", model, **options)
        self.press("segmentationButton")

    def click(self, model, label, voxel):
        self.choose("deepgrowModelSelector", model)
        self.choose("labelComboBox", label)
        self._place(self.widget.dgPositivePointListNode, voxel)

    def update_clicks(self, model):
        self.choose("deepgrowModelSelector", model)
        self.press("dgUpdateButton")

    def delete_points(self):
        self.widget.dgPositivePointListNode.RemoveAllControlPoints()

    def scribble(self, model, label, foreground=None, background=None, box=None):
        self.choose("scribblesMethodSelector", model)
        self.choose("scribLabelComboBox", label)
        self.ui.paintScribblesButton.checked = True
        self.press("paintScribblesButton")
        for name, where in (("foreground_scribbles", foreground), ("background_scribbles", background)):
            if where is not None:
                self.paint(name, where)
        for corner in box or ():
            self._place(self.ui.scribblesPlaceWidget.currentNode(), corner)
        self.press("updateScribblesButton")

    def import_label(self, path):
        self.ui.labelPathLineEdit.currentPath = str(path)
        self.press("importLabelButton")

    def submit(self):
        """Gives the server's answer, as Slicer's dialog shows it."""
        *_, (_, _, details) = self.press("saveLabelButton")
        return json.loads(details)

    def train(self, model, **options):
        self.choose("trainerBox", model)
        self.set_options("train", model, **options)
        self.press("trainingButton")

    def watch_training(self):
        """Lets the timer fire. Gives whether it still runs, the progress bar and the accuracy bar."""
        self.widget.timer.emit("timeout")
        return bool(self.widget.timer), self.ui.trainingProgressBar.value, self.ui.accuracyProgressBar.value
