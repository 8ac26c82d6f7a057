"""The workspace as MONAI Label's datastore. Every image id may also name one sequence, as `case@flair`."""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore

from vessel_tumor.admin.export import export_studies
from vessel_tumor.annotation import submit
from vessel_tumor.annotation.provenance import enable_transfers
from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.checked import marked_names
from vessel_tumor.imaging.formats import split_name, write_volume
from vessel_tumor.server.background.archive_watch import PATIENCE_SECONDS
from vessel_tumor.store.cases.case import RIGHT_HANDED, Case, View
from vessel_tumor.store.cases.dicom_cases import series_identifiers
from vessel_tumor.store.files import remove_idle, replacing, sha256
from vessel_tumor.store.labels.mask_cache import ANYONE
from vessel_tumor.store.labels.record import APPROVED, Info, status_of
from vessel_tumor.store.labels.tags import DRAFT, FINAL, PARTIAL, checked_tag, tag_order
from vessel_tumor.store.workspace import Workspace

VIEWABLE = (".nii.gz", ".nii", ".nrrd", ".mha")
VIEW_IDLE_SECONDS = 24 * 3600
OPEN_VIEWS = 200


def _is_viewable(view: View) -> bool:
    as_stored = not view.case.study and not view.right_handed
    return as_stored and view.source.header.channels == 1 and view.source.path.name.endswith(VIEWABLE)


def _extension(view: View) -> str:
    return split_name(view.source.path.name)[1] if _is_viewable(view) else ".nii.gz"


def _image_info(view: View, stored: Info) -> Info:
    case = view.case
    own = {"name": view.id + _extension(view), "task": case.task.name, "sequence": view.sequence}
    task = case.task
    names = task.outline if task.parts_need in case.missing(task) else dict(task.labels)
    return stored | own | {"sequences": list(case.sequences), "label_names": names} | _dicom_info(view)


def _dicom_info(view: View) -> Info:
    if not (study := view.case.study):
        return {}
    shown = series_identifiers(view.source.series) if view.source.series else {}
    series = {name: series_identifiers(source.series) for name, source in view.case.sequences.items() if source.series}
    return {"StudyInstanceUID": study.uid, "Modality": "MR", **shown, "series": series, "doubts": view.case.doubts}


def _label_info(case: Case, stored: Info) -> Info:
    usual = [{"name": name, "idx": value} for name, value in case.task.labels.items()]
    # The Reviewer saves a download under this name, and Slicer goes by its extension.
    info: Info = {"label_info": usual} | stored | {"name": f"{case.id}.nii.gz"}
    return {"params": {"label_names": {entry["name"]: entry["idx"] for entry in info["label_info"]}}} | info


class StudiesDatastore(Datastore):
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        enable_transfers(workspace)
        self._studies, self._labels = workspace.studies, workspace.labels
        self._name, self._description = workspace.root.name, "Brain MRI studies"
        # Slicer looks for a sample's draft in the listing, so views that were handed out are listed too.
        self._open_views: deque[str] = deque(maxlen=OPEN_VIEWS)

    def name(self) -> str:
        return self._name

    def set_name(self, name: str) -> None:
        self._name = name

    def description(self) -> str:
        return self._description

    def set_description(self, description: str) -> None:
        self._description = description

    def refresh(self) -> None:
        self.workspace.catch_up(PATIENCE_SECONDS)
        self._studies.refresh()

    def list_images(self) -> list[str]:
        return list(self._studies.catalog.cases)

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        cases, tag = self._studies.catalog.cases, checked_tag(label_tag or FINAL)
        return sorted(self._labels.finished(cases) if tag == FINAL else self._labels.find(cases.values(), tag))

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        labelled = set(self.get_labeled_images(label_tag))
        return [case_id for case_id in self.list_images() if case_id not in labelled]

    def status(self) -> dict[str, Any]:
        cases = self._studies.catalog.cases
        finished = self._labels.finished(cases)
        counts = {tag: len(finished if tag == FINAL else self.get_labeled_images(tag)) for tag in self._labels.tags()}
        partly = len(cases.keys() & self._labels.records.checked_counts().keys() - finished)
        # Slicer offers Train only once something is completed, and a few slices are enough for that.
        return {
            "total": len(cases),
            "completed": counts[FINAL] + partly,
            "partly_labelled": partly,
            "label_tags": counts,
        }

    def datalist(self) -> list[dict[str, Any]]:
        cases = self._studies.catalog.cases
        counted, records = self.workspace.reviews.counted(cases.values()), self._labels.records.all()
        # Another tool would take a partial label for a whole one.
        partial = {key for key, record in records.items() if record.checked_slices}
        return [
            {"id": case_id, "image": str(View(cases[case_id]).source.path), "label": str(label.paths[0])}
            for case_id, label in sorted(counted.items())
            if (case_id, label.tag) not in partial
        ]

    def json(self) -> dict[str, Any]:
        catalog, image_info, label_info = self._studies.catalog, self._studies.all_info(), self._labels.all_info()
        tagged = {tag: self._labels.find(catalog.cases.values(), tag) for tag in self._labels.tags()}
        views = [View(case) for case in catalog.cases.values()]
        for name in list(self._open_views):
            try:
                views.append(catalog.view(name))
            except Refusal:
                continue
        objects: dict[str, Any] = {}
        for view in views:
            case = view.case
            shown = {tag: tag for tag, found in tagged.items() if case.id in found}
            if view.chosen and (own := submit.shown_tag(self.workspace, view, DRAFT)) != DRAFT:
                shown[DRAFT] = own
            objects[view.id] = {
                "image": {"ext": _extension(view), "info": _image_info(view, image_info.get(case.id, {}))},
                "labels": {
                    tag: {"ext": ".nii.gz", "info": _label_info(case, label_info.get((case.id, stored), {}))}
                    for tag, stored in sorted(shown.items(), key=lambda entry: tag_order(entry[0]))
                },
            }
            if shown.get(DRAFT) == PARTIAL:
                # It is sent with frames.
                objects[view.id]["labels"][DRAFT]["info"]["params"] = {"label_names": marked_names(case.task)}
        skipped = {entry.name_under(self.workspace.root): entry.reason for entry in catalog.skipped}
        if self.workspace.archive:
            skipped |= self.workspace.archive.corrections.refusals()
        return {"name": self._name, "description": self._description, "objects": objects, "skipped": skipped}

    def get_image_uri(self, image_id: str) -> str:
        return self._file_of(self._studies.view(image_id))

    def _file_of(self, view: View) -> str:
        """Return a 3D file that Slicer can open: the scan itself where possible."""
        if _is_viewable(view):
            return str(view.source.path)
        views = self.workspace.folder / "views"
        name = view.sequence + RIGHT_HANDED if view.right_handed else view.sequence
        path = views / view.case.cache_key / f"{name}.nii.gz"
        if not path.exists():
            remove_idle(views, VIEW_IDLE_SECONDS)
            with replacing(path) as partial:
                write_volume(partial, view.read())
        path.parent.touch()
        return str(path)

    def get_image(self, image_id: str, params: Any = None) -> bytes:
        return Path(self.get_image_uri(image_id)).read_bytes()

    def write_views(self, case: Case) -> None:
        """Write the files that a sample names, ahead of time."""
        for view in (View(case).made_right_handed(), *(View(case, name) for name in case.sequences)):
            self._file_of(view)

    def get_image_info(self, image_id: str) -> Info:
        return self._described(self._studies.view(image_id))

    def handed_out(self, view: View) -> Info:
        self._open_views.append(view.id)
        return self._described(view)

    def _described(self, view: View) -> Info:
        path, files = self._file_of(view), {name: self._file_of(View(view.case, name)) for name in view.case.sequences}
        # Without a checksum, Slicer shows whatever it once downloaded under the same name.
        located = {"id": view.id, "path": path, "checksum": f"SHA256:{sha256(Path(path))}", "sequence_paths": files}
        return _image_info(view, self._studies.info(view.case)) | located

    def update_image_info(self, image_id: str, info: Info) -> None:
        self._studies.update_info(self._studies.view(image_id).case, info)

    def add_image(self, image_id: str, image_filename: str, image_info: Info) -> str:
        return submit.add_scan(self.workspace, image_id, Path(image_filename), image_info).id

    def remove_image(self, image_id: str) -> None:
        view = self._studies.view(image_id)
        if view.chosen and len(view.case.sequences) > 1:
            raise Conflict(f"{image_id!r} is one sequence of {view.case.id}. Only a whole case can be removed.")
        submit.remove_scan(self.workspace, view.case)

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        case = self._studies.view(image_id).case
        return {tag: case.id for tag in self._labels.tags() if self._labels.find([case], tag)}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(tag, "")

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        case = self._studies.view(label_id).case
        if not (paths := self._labels.find([case], checked_tag(label_tag))):
            raise NotFound(f"{case.id} has no label with the tag {label_tag!r}.")
        return str(paths[case.id][0])

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> bytes:
        with self.workspace.temporary_folder() as folder:
            path = folder / f"label{(params or {}).get('extension', '.nii.gz')}"
            view = self._studies.view(label_id)
            label = submit.export_label(self.workspace, view, checked_tag(label_tag), path)
            ViewerState(self.workspace.mask_cache, view.case, ANYONE).show(label.volume, label.sequence, label.notes)
            return path.read_bytes()

    def get_label_info(self, label_id: str, label_tag: str) -> Info:
        self.get_label_uri(label_id, label_tag)
        case, tag = self._studies.view(label_id).case, checked_tag(label_tag)
        return _label_info(case, self._labels.info(case, tag)) | {"history": self._labels.history(case, tag)}

    def update_label_info(self, label_id: str, label_tag: str, info: Info) -> None:
        self.get_label_uri(label_id, label_tag)
        case, tag = self._studies.view(label_id).case, checked_tag(label_tag)
        if status_of(info) == APPROVED and (tag == DRAFT or self._labels.records.get(case.id, tag).model_version):
            raise Conflict("A model's draft cannot be approved as it lies. Save it as a new version, and approve that.")
        # The names describe the stored voxels.
        self._labels.update_info(case, tag, {key: value for key, value in info.items() if key != "label_info"})

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: Info) -> str:
        view = self._studies.view(image_id)
        submit.submit_label(self.workspace, view, Path(label_filename), checked_tag(label_tag), label_info)
        return view.case.id

    def remove_label(self, label_id: str, label_tag: str) -> None:
        submit.withdraw_label(self.workspace, self._studies.view(label_id).case, checked_tag(label_tag))

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        """Returns the path of a zip of the labelled cases that opens as a studies folder. The caller deletes it."""
        with self.workspace.temporary_folder() as folder:
            export_studies(self.workspace, folder / "dataset.zip", limit_cases)
            lasting = Path(tempfile.mkdtemp(dir=self.workspace.scratch), "dataset.zip")
            return str((folder / "dataset.zip").rename(lasting))
