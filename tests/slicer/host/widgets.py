"""Stand-ins for Qt and CTK. Those whose state the modules read keep it and signal its changes; the rest do nothing.

As in PythonQt, a Qt property is an attribute and not a method.
"""

from collections import defaultdict
from types import SimpleNamespace
from typing import ClassVar
from xml.etree import ElementTree

SETTINGS = {}


class Inert:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *_, **__):
        return Inert()


class Signal(list):
    connect = list.append


class Widget(Inert):
    def __init__(self, text="", *_):
        self._signals, self._blocked = defaultdict(Signal), False
        self.text, self.checked, self.enabled, self.value = text, False, True, 0
        self.clicked = self._signals["clicked"]

    def connect(self, signal, slot):
        self._signals[signal.partition("(")[0]].append(slot)

    def emit(self, signal, *values):
        for slot in () if self._blocked else self._signals[signal]:
            # PythonQt passes as many values as the slot requires.
            function = getattr(slot, "__func__", slot)
            required = function.__code__.co_argcount - len(function.__defaults__ or ()) - (function is not slot)
            slot(*values[:required])

    def blockSignals(self, blocked):
        before, self._blocked = self._blocked, blocked
        return before

    def click(self):
        assert self.enabled, "The button is disabled."
        self.emit("clicked", self.checked)

    def setEnabled(self, enabled):
        self.enabled = bool(enabled)

    def setChecked(self, checked):
        self.checked = checked

    def setText(self, text):
        self.text = text

    setPlainText = setText

    def setValue(self, value):
        self.value = value


class CheckBox(Widget):
    pass


class ComboBox(Widget):
    def __init__(self):
        super().__init__()
        self._items, self.currentIndex = [], -1

    @property
    def count(self):
        return len(self._items)

    @property
    def currentText(self):
        return self.itemText(self.currentIndex)

    @currentText.setter
    def currentText(self, text):
        self.setCurrentText(text)

    def setCurrentText(self, text):
        if text in self._items:
            self.setCurrentIndex(self.findText(text))

    def setCurrentIndex(self, index):
        index = index if 0 <= index < self.count else -1
        if index != self.currentIndex:
            self.currentIndex = index
            self.emit("currentIndexChanged", index)

    def itemText(self, index):
        return self._items[index] if 0 <= index < self.count else ""

    def findText(self, text):
        return self._items.index(text) if text in self._items else -1

    def addItem(self, *parts):
        self._items.append(next(part for part in parts if isinstance(part, str)))
        if self.count == 1:
            self.setCurrentIndex(0)

    def addItems(self, texts):
        for text in texts:
            self.addItem(text)

    def clear(self):
        self._items = []
        self.setCurrentIndex(-1)


class TableItem(Inert):
    def __init__(self, text):
        self._text = text

    def text(self):
        return self._text

    def flags(self):
        return 0


class Table(Widget):
    def __init__(self):
        super().__init__()
        self._cells, self.rowCount = {}, 0

    def clear(self):
        self._cells = {}

    def setRowCount(self, count):
        self.rowCount = count

    def setItem(self, row, column, cell):
        self._cells[row, column] = cell

    setCellWidget = setItem

    def cellWidget(self, row, column):
        return self._cells[row, column]

    def item(self, row, column):
        cell = self._cells[row, column]
        return cell if isinstance(cell, TableItem) else None


class PlaceWidget(Widget):
    _node = None

    def setCurrentNode(self, node):
        self._node = node

    def currentNode(self):
        return self._node


class Settings:
    def contains(self, key):
        return key in SETTINGS

    def value(self, key):
        return SETTINGS.get(key)

    def setValue(self, key, value):
        SETTINGS[key] = value


class SettingsPanel(Inert):
    def registerProperty(self, key, widget, name, _signal):
        SETTINGS.setdefault(key, getattr(widget, name))


class Dialog(Widget):
    """The one dialog with fields is the login."""

    login = ("", "")

    def exec(self):
        self.ui.username.text, self.ui.password.text = Dialog.login


class Timer(Widget):
    """It never fires by itself."""

    due: ClassVar = []

    @classmethod
    def singleShot(cls, _milliseconds, slot):
        cls.due.append(slot)


class Library(SimpleNamespace):
    """A module in which every class that is not given is a plain widget."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Widget


qt = Library(
    QCheckBox=CheckBox,
    QComboBox=ComboBox,
    QTableWidget=Table,
    QTableWidgetItem=TableItem,
    QSettings=Settings,
    QDialog=Dialog,
    QTimer=Timer,
    QApplication=Inert(),
    QLineEdit=type("QLineEdit", (Widget,), {"Password": 2}),
    Qt=SimpleNamespace(ItemIsEditable=2, ToolTipRole=3, WaitCursor=3),
    SIGNAL=str,
)
ctk = Library(
    ctkSettingsPanel=SettingsPanel,
    ctkBooleanMapper=lambda box, *_: SimpleNamespace(valueAsInt=int(box.checked)),
)


def load_ui(path):
    """Makes the widgets of a Qt Designer file, as the attributes of `named`."""
    special = {"ctkComboBox": ComboBox, "qSlicerMarkupsPlaceWidget": PlaceWidget}
    form = Widget()
    form.named = SimpleNamespace()
    for element in ElementTree.parse(path).iter("widget"):
        kind = element.get("class")
        widget = (special.get(kind) or getattr(qt, kind))()
        widget.checked = element.findtext("property[@name='checked']/bool") == "true"
        setattr(form.named, element.get("name"), widget)
    return form
