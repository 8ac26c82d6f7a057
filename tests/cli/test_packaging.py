"""What an installation and the container rest on. `make check-install` runs the installed package itself."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import requests
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dicom_support import save_dicom_tumor
from orthanc import Orthanc
from vessel_tumor.cli import _parser
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.auth.guards import objection
from vessel_tumor.store.workspace import Workspace

REPOSITORY = Path(__file__).resolve().parents[2]
DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()
COMPOSE = (REPOSITORY / "compose.yaml").read_text()
REQUIRED_PASSWORD = re.compile(r"\$\{ORTHANC_PASSWORD:\?[^}]*\}")


def test_the_install_check_names_missing_stray_and_stale_files(tmp_path):
    content_faults = runpy.run_path(str(REPOSITORY / ".ci" / "check_install.py"))["content_faults"]
    source, package = tmp_path / "source", tmp_path / "package"
    (source / "weights").mkdir(parents=True)
    for name in ("cli.py", "weights/card.json"):
        (source / name).write_text(name)
    shutil.copytree(source, package)
    for command in ("init", "add ."):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    assert content_faults(package, source) == []

    (package / "weights" / "card.json").rename(package / "app.log")
    (package / "cli.py").write_text("earlier")
    faults = content_faults(package, source)
    assert faults == ["weights/card.json is missing", "app.log is not tracked", "cli.py differs"]


def installed_for(lines):
    """The distributions that pip installs for these requirements."""
    pending, found = list(map(Requirement, lines)), set()
    while pending:
        requirement = pending.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or [])
                pending += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in found}


def test_the_package_imports_nothing_that_only_the_dev_extra_brings():
    imported = set()
    for path in (REPOSITORY / "apps" / "vessel_tumor").rglob("*.py"):
        # That one runs in Slicer's Python.
        if "slicer_module" in path.parent.parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    lines = (REPOSITORY / "requirements.txt").read_text().splitlines()
    installed = installed_for(line for line in lines if line and not line.startswith("#"))
    provided = {
        module
        for module, distributions in metadata.packages_distributions().items()
        if installed.intersection(map(canonicalize_name, distributions))
    }
    assert "torch" in imported
    assert "pytest" not in provided
    assert imported - provided - sys.stdlib_module_names == {"vessel_tumor"}


@pytest.mark.parametrize("minor", [10, 13])
def test_make_names_the_supported_pythons(tmp_path, minor):
    for name in ("Makefile", "pyproject.toml", "requirements.txt", "constraints.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.version_info = (3, {minor}, 0)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = ["make", "serve", f"PYTHON={sys.executable}"]
    made = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert made.returncode != 0
    assert "needs Python 3.11 or 3.12" in made.stderr
    assert not (tmp_path / ".venv").exists()


def test_compose_publishes_its_ports_to_the_host_alone():
    ports = [port for service in yaml.safe_load(COMPOSE)["services"].values() for port in service["ports"]]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_the_image_serves_its_volume_on_the_port_that_it_checks():
    args = _parser().parse_args(json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1]))
    assert f"\nVOLUME {args.studies}\n" in DOCKERFILE
    assert f"http://127.0.0.1:{args.port}/health" in DOCKERFILE


def test_the_host_of_a_container_may_sign_in_without_tls_and_no_other_machine():
    in_image = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    for command in (in_image, yaml.safe_load(COMPOSE)["services"]["server"]["command"]):
        options = ServerOptions.parse({"plain_http": _parser().parse_args(command).plain_http})
        for host, answered in ((b"127.0.0.1:8000", True), (b"scans.invalid:8000", False)):
            scope = {"client": ("172.17.0.1", 1), "scheme": "http", "path": "/auth/login", "headers": [(b"host", host)]}
            assert (objection(scope, accounts=True, plain_http=options.plain_http) is None) == answered


def test_composes_orthanc_admits_only_the_server_which_keeps_its_state_on_the_volume(
    archive_programs, tmp_path, monkeypatch
):
    services = yaml.safe_load(REQUIRED_PASSWORD.sub("chosen-in-dotenv", COMPOSE))["services"]
    server, settings = services["server"], json.loads(services["orthanc"]["environment"]["ORTHANC_JSON"])
    assert settings["RegisteredUsers"] == {"archive": "chosen-in-dotenv"}
    assert not settings["DicomServerEnabled"]
    for name in ("MONAI_LABEL_DICOMWEB_USERNAME", "MONAI_LABEL_DICOMWEB_PASSWORD"):
        monkeypatch.setenv(name, server["environment"][name])
    assert f"workspace:{re.search('XDG_DATA_HOME=([^ ]+)', DOCKERFILE)[1]}" in server["volumes"]
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "volume"))
    save_dicom_tumor(tmp_path / "export", 1, shape=(16, 18, 12))

    with Orthanc(tmp_path / "orthanc", ("archive", "chosen-in-dotenv"), **settings) as orthanc:
        export = Path(shutil.make_archive(tmp_path / "export", "zip", tmp_path / "export"))
        orthanc.store(export)
        args = _parser().parse_args(
            [word.replace("http://orthanc:8042", orthanc.address) for word in server["command"]]
        )
        workspace = Workspace(args.studies, args.workspace)
        workspace.catch_up()
        assert len(workspace.studies.catalog.cases) == 1
        assert workspace.folder.is_relative_to(tmp_path / "volume")

        orthanc.login = None
        with pytest.raises(requests.HTTPError, match="401"):
            orthanc.request("GET", "/patients")
