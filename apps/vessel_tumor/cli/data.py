"""Data in and out: a dataset for nnU-Net, backups, repairs, and deleting a patient."""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from vessel_tumor.cli.shared import Commands, open_workspace, operator, studies, visit_workspace
from vessel_tumor.cli.terminal import print_table, printable, with_progress
from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.store.database import ACCOUNTS, AUDIT, INDEX
from vessel_tumor.store.locations import default_workspace, require_safe_place
from vessel_tumor.store.workspace import Workspace

if TYPE_CHECKING:
    from vessel_tumor.admin.bundles import Manifest
    from vessel_tumor.admin.patients import Patient
    from vessel_tumor.store.repair import Repaired

MOST_LISTED = 12
CONFIRMATION = "delete"
# What an admin must know when these tables have lost rows.
LOSSES = {
    "label_info": "Labels may have lost their author and verdict, so a flagged one may count again: review them.",
    "label_history": "Earlier versions of labels may no longer be listed. Their files stay in history/.",
    "served": "Another model version may be served now: check with `vessel-tumor models`.",
    "holdouts": "Training may hold out other data than before.",
    "series_choices": "Choices of DICOM series may be lost: make them again.",
    "deleted": "Scans of deleted patients may be read again: delete those patients again.",
    "accounts": "Accounts may be lost: add them again. The server stays shut meanwhile.",
    "entries": "The audit trail has lost entries.",
}


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)))


def export(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.export import RECORD, export_dataset
    from vessel_tumor.inference.inputs import stated_order

    with visit_workspace(args) as workspace:
        workspace.catch_up()
        done = export_dataset(
            workspace,
            workspace.tasks.named(args.model),
            args.output,
            only=args.cases,
            sequences=stated_order(args.sequences),
            outline_only=args.outline,
            progress=lambda cases: with_progress(cases, max(1, len(cases)), "Writing"),
        )
        workspace.audit.record(operator(), "exported dataset", args.model, f"{len(done.names)} cases to {args.output}")
    _say(
        *(f"Left out {case_id}: {reason}" for case_id, reason in sorted(done.left_out.items())),
        f"{len(done.names)} cases are in {args.output}, {len(done.partial)} of them partly labelled; "
        f"{len(done.left_out)} were left out. {RECORD} lists them all.",
        f"Channels: {', '.join(done.sequences)}.{' The labels are outlines.' * done.outline_only}",
    )
    if not re.fullmatch(r"Dataset\d{3}_.+", args.output.absolute().name):
        print("nnU-Net finds it under a name such as $nnUNet_raw/Dataset001_Brain.")
    return 0


def _scans_in(manifest: "Manifest") -> str:
    if manifest.about.get("studies") == "archive":
        return "Of the archive's scans, it holds those of labelled studies."
    if manifest.about.get("scans") == "included":
        return "It holds your own scans too."
    return "Your own scans are NOT in it, only uploaded ones. `backup --scans` includes them."


def _existing_workspace(args: argparse.Namespace) -> Path:
    folder: Path = args.workspace or default_workspace(args.studies)
    if not any((folder / name).exists() for name in (INDEX, AUDIT, "history")):
        raise NotFound(f"There is no workspace at {folder}. If the server's lies elsewhere, give --workspace.")
    return folder


def backup(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.backup import back_up

    _existing_workspace(args)
    workspace = open_workspace(args)
    manifest = back_up(workspace, args.output, scans=args.scans)
    workspace.audit.record(operator(), "backed up", "", str(args.output))
    size = args.output.stat().st_size / 1e6
    _say(f"{args.output} holds {len(manifest.files)} files, {size:,.1f} MB, and is not encrypted.", _scans_in(manifest))
    return 0


def restore(args: argparse.Namespace) -> int:
    from vessel_tumor.admin import restore as restoring

    manifest, kept, repaired = restoring.restore(args.backup, args.studies, args.workspace, repair=args.repair)
    workspace = open_workspace(args)
    workspace.audit.record(operator(), "restored", "", f"the backup of {manifest.created}")
    _say(
        *(f"Kept {file}, which the backup lacks or has otherwise." for file in kept),
        f"The backup of {manifest.created} is restored. {_scans_in(manifest)}",
        "Patients who were deleted since then are back: delete them again.",
    )
    _report_repairs(workspace, repaired)
    _report_locked(workspace)
    return 0


def repair(args: argparse.Namespace) -> int:
    from vessel_tumor.store import repair as repairing

    require_safe_place(args.studies, args.workspace, creating=False)
    if not (repaired := repairing.repair(_existing_workspace(args))):
        print("The index, the accounts and the audit trail are sound. Nothing was changed.")
        return 0
    workspace = open_workspace(args)
    _report_repairs(workspace, repaired)
    if any(one.name == ACCOUNTS for one in repaired):
        _report_locked(workspace)
    return 0


def _report_repairs(workspace: Workspace, repaired: "list[Repaired]") -> None:
    for name, copy, incomplete in repaired:
        workspace.audit.record(operator(), "repaired", "", name)
        tables = f"These tables could not be read in full: {', '.join(incomplete)}."
        _say(f"{name} is rebuilt. {tables if incomplete else 'Every table was read to its end.'}")
        for table in sorted(LOSSES.keys() & incomplete):
            print(LOSSES[table])
        if copy:
            _say(f"The damaged file is kept as {workspace.folder / copy}. Delete it once you need it no more.")


def _report_locked(workspace: Workspace) -> None:
    if accounts := workspace.accounts.locked():
        _say(
            "Every login and personal address is revoked, and these accounts are locked: "
            + ", ".join(f"{account.name} ({account.role})" for account in accounts),
            "Open those that should still exist with `vessel-tumor users unlock STUDIES NAME`, "
            "or with `users password` if the password has changed since.",
        )


def _print_files(heading: str, files: list[Path]) -> None:
    if files:
        _say(heading, *(f"  {file}" for file in files[:MOST_LISTED]))
    if len(files) > MOST_LISTED:
        _say(f"  and {len(files) - MOST_LISTED} more")


def _preview(workspace: Workspace, patient: "Patient", scans: bool) -> None:
    from vessel_tumor.admin.deletion import traces_of, trained_on
    from vessel_tumor.store.labels.stock_index import STOCK_INDEX

    traces = traces_of(workspace, patient.marks)
    _say(f"Cases: {', '.join(patient.ids)}")
    inside = [file for file in traces.files if not file.is_relative_to(workspace.folder)]
    _print_files("To be deleted from the studies:", [*inside, *(traces.own_files if scans else ())])
    counts = Counter(file.relative_to(workspace.folder).parts[0] for file in traces.files if file not in inside)
    counts["rows of the index"] = sum(map(len, traces.rows.values()))
    print(f"To be deleted from the workspace: {', '.join(f'{name}: {count}' for name, count in counts.items())}")
    print("To be emptied, for all patients: caches, sessions and training checkpoints")
    if not scans:
        _print_files("Your own files STAY, and are no longer read. --scans deletes them too:", traces.own_files)
    _print_files("These STAY, and may be the patient's too:", traces.strays)
    if not scans and (workspace.root / STOCK_INDEX).exists():
        print(f"The stock server's {STOCK_INDEX} keeps its entries. --scans removes them.")
    if workspace.archive:
        print("The archive keeps the scans and their segmentations, and OHIF still shows them. Delete them there.")
    print("The audit trail and the models' cards keep case ids. Backups and exports are not changed.")
    if versions := trained_on(workspace, patient.marks):
        print("These model versions have learned from the patient, and stay:")
        served = {(name, workspace.versions.served_id(task)) for name, task in workspace.tasks.all().items()}
        rows = [[*row, "yes" if row[:2] in served else ""] for row in versions]
        print_table([["model", "version", "how", "served"], *rows])
    else:
        print("No model version has learned from the patient.")


def _confirmed() -> bool:
    try:
        return input(f"This cannot be undone. Type {CONFIRMATION} to go on: ").strip() == CONFIRMATION
    except EOFError:
        return False


def _readmit(workspace: Workspace, names: list[str]) -> int:
    for name in names:
        if not (marks := workspace.deletions.of_case(name)).digests:
            raise NotFound(f"No case {name!r} was deleted.")
        workspace.deletions.lift(marks)
        workspace.audit.record(operator(), "readmitted", name)
    print("Their scans are read again. Their labels stay deleted.")
    return 0


def delete(args: argparse.Namespace) -> int:
    from vessel_tumor.admin import deletion
    from vessel_tumor.admin.patients import patient_of

    workspace = open_workspace(args)
    if args.readmit:
        return _readmit(workspace, args.cases)
    workspace.catch_up()
    patient = patient_of(workspace, args.cases, lookalikes=args.related)
    _preview(workspace, patient, args.scans)
    if patient.lookalikes and not args.only:
        _say(*(f"{name} may be the same patient: {why}." for name, why in patient.lookalikes.items()))
        raise Refusal("Nothing was deleted. Add --related to delete those cases too, or --only to keep them.")
    if not (args.yes or _confirmed()):
        raise Refusal("Nothing was deleted. Confirm it, or add --yes.")
    deletion.delete(workspace, patient, operator(), own_files=args.scans)
    workspace.remove_leftovers()
    print("Deleted.")
    return 0


def register(commands: Commands) -> None:
    command = commands.add_parser("export", parents=[studies], help="write the labelled cases as an nnU-Net dataset")
    command.add_argument("--model", required=True)
    command.add_argument("--output", required=True, type=Path, metavar="DIR", help="such as Dataset001_Brain")
    command.add_argument("--sequences", help="the channels, such as flair,t1c (default: all that some case has)")
    command.add_argument("--outline", action="store_true", help="the whole tumour only, without its classes")
    command.add_argument("--cases", nargs="+", default=[], metavar="CASE", help="only these")
    command.set_defaults(run=export)

    command = commands.add_parser("backup", parents=[studies], help="save labels, history, models and accounts")
    command.add_argument("--output", required=True, type=Path, metavar="FILE")
    command.add_argument("--scans", action="store_true", help="include your own scans")
    command.set_defaults(run=backup)

    command = commands.add_parser("restore", parents=[studies], help="make a workspace from a backup")
    command.add_argument("backup", type=Path, metavar="FILE")
    command.add_argument("--repair", action="store_true", help="keep what can be read of a damaged database in it")
    command.set_defaults(run=restore)

    command = commands.add_parser("repair", parents=[studies], help="rebuild a damaged index, accounts or audit trail")
    command.set_defaults(run=repair)

    command = commands.add_parser("delete", parents=[studies], help="delete a patient, with all labels and caches")
    command.add_argument("cases", nargs="+", metavar="CASE")
    command.add_argument("--scans", action="store_true", help="delete your own files of the patient too")
    command.add_argument("--yes", action="store_true", help="do not ask for confirmation")
    choice = command.add_mutually_exclusive_group()
    choice.add_argument("--related", action="store_true", help="include the cases that may be the same patient's")
    choice.add_argument("--only", action="store_true", help="keep those cases")
    choice.add_argument("--readmit", action="store_true", help="read a deleted patient's scans again")
    command.set_defaults(run=delete)
