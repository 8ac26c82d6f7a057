"""The workspace's copies of an archive's series and its other files for one, as backup and deletion see them."""

from pathlib import Path

from vessel_tumor.store.archive.handled import Handled
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.stored_files import StoredFiles, named_by


def stored_copies(labels: LabelStore) -> tuple[StoredFiles, ...]:
    def of_labelled(copies: list[Path]) -> list[Path]:
        # The archive may have purged a labelled study since.
        labelled = labels.studies_with_labels(labels.tags())
        return [copy for copy in copies if copy.parent.name in labelled]

    studies = StoredFiles("archive/*", of_patients=named_by("uid"))
    return studies, StoredFiles("archive/*/*.zip", backup=of_labelled), Handled.FILES
