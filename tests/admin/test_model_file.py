import json
import time
import zipfile

import numpy as np
import onnx
import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import load, save

from data_support import repacked
from support import save_tumor
from vessel_tumor.admin.model_file import export_model, import_model
from vessel_tumor.errors import Refusal
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.model import Model
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL, parse_task


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return Workspace(tmp_path / "home")


def file_of(home, task):
    export_model(home.versions.get(task), path := home.root.with_name(f"{task.name}.zip"))
    return path, zipfile.ZipFile(path).read


def test_a_version_moves_and_gives_the_same_mask(home, workspace, studies, run, tmp_path):
    starter = home.versions.get(TUMOR)
    card = starter.card.model_copy(update={"started_from": "v1"})
    original = home.versions.add(TUMOR, card, starter.weights.read_bytes(), starter.int8.read_bytes())
    workspace.versions.serve(TUMOR, workspace.versions.add(TUMOR, card, b"other weights").id)
    run("models", home.root, "--model", "tumor", "--version", "v1", "--export", file := tmp_path / "model.zip")
    assert "not served, as v2" in run("models", studies, "--starters", "none", "--import", file)
    assert "already here as v2" in run("models", studies, "--starters", "none", "--import", file)
    moved = workspace.versions.get(TUMOR, "v2")
    assert (workspace.versions.trained_ids(TUMOR), workspace.versions.served_id(TUMOR)) == (["v1", "v2"], "v1")
    assert (moved.card.trained_on, moved.card.seen) == (card.trained_on, card.seen)
    assert (moved.card.imported_as, moved.card.started_from) == ("v1", "elsewhere:v1")
    assert moved.int8.read_bytes() == starter.int8.read_bytes()
    save_tumor(studies, "p1", 1)
    masks = [
        segment(TUMOR, workspace.studies.view("p1"), one, "cpu", None).label.volume.voxels for one in (original, moved)
    ]
    assert masks[0].any() and np.array_equal(*masks)


def test_the_routes_move_a_version(home, workspace):
    def client_of(served):
        service = Service(served, ServerOptions())
        return TestClient(create_api(service, service.info), "http://localhost", client=("127.0.0.1", 1))

    sent, client = client_of(home).get("/model/file/vessel").content, client_of(workspace)
    assert "not a tumor model" in client.put("/model/tumor", files={"file": sent}).json()["detail"]
    answers = [client.put("/model/vessel", files={"file": sent}).json() for _ in range(2)]
    assert [(one["version"], one["new"], one["served"]) for one in answers] == [
        ("v1", True, False),
        ("v1", False, False),
    ]
    assert client.get("/model/vessel?version=v1").content == home.versions.get(VESSEL).weights.read_bytes()


def test_a_damaged_or_false_file_is_refused_quickly(home, workspace, tmp_path):
    file, read = file_of(home, VESSEL)

    def card(section, **changes):
        content = json.loads(read("card.json"))
        (content["recipe"][section] if section else content).update(changes)
        return {"card.json": json.dumps(content).encode()}

    tensors = load(read("weights.safetensors"))
    tensors["first.output.bias"][0] = float("nan")
    torch.save(tensors, tmp_path / "pickled")
    for changes, reason in (
        (card("network", widths=[2048] * 8), "do not fit"),
        (card("network", widths=[10**6] * 3), "widths"),
        (card("network", planes=[7]), "planes"),
        (card("", labels={"vessel": 2}), "labels"),
        (card("", task="../liver"), "liver"),
        (card("", seconds=float("inf")), "card is damaged"),
        (card("", format=2), "newer release"),
        ({"weights.safetensors": save(tensors)}, "not finite"),
        ({"weights.safetensors": (tmp_path / "pickled").read_bytes()}, "never opened"),
        ({"../card.json": b"{}"}, "leads out"),
        ({"run.py": b""}, "must hold"),
        ({"card.json": bytes(33 << 20)}, "larger than"),
    ):
        changed, started = repacked(file, changes), time.process_time()
        with pytest.raises(Refusal, match=reason):
            import_model(workspace, changed)
        assert time.process_time() - started < 5
    with pytest.raises(Refusal, match="checksum"):
        import_model(workspace, repacked(file, card("", steps=1), listed=False))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(Refusal, match="cut short"):
        import_model(workspace, file)
    assert not workspace.versions.all(VESSEL) and not list(workspace.scratch.iterdir())


@pytest.mark.parametrize("changes", [{"widths": [2048]}, {"voxel_mm": 1.2}, {"widths": [8] * 8}, {"votes": [2, 0, 0]}])
def test_a_coarse_stage_that_would_fill_the_memory_or_skew_the_mask_is_refused(home, workspace, changes):
    file, read = file_of(home, TUMOR)
    card = json.loads(read("card.json"))
    card["recipe"]["coarse"].update(changes)
    with pytest.raises(Refusal, match="coarse cannot be"):
        import_model(workspace, repacked(file, {"card.json": json.dumps(card).encode()}))


def point_outside(graph):
    onnx.external_data_helper.set_external_data(
        tensor := max(graph.initializer, key=lambda one: len(one.raw_data)), "other"
    )
    tensor.ClearField("raw_data")


def change_a_weight(graph):
    tensor = max(graph.initializer, key=lambda one: len(one.raw_data))
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 32]) + tensor.raw_data[1:]


def change_a_range(graph):
    name = next(node for node in reversed(graph.node) if node.op_type == "DequantizeLinear").input[2]
    tensor = next(one for one in graph.initializer if one.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.uint8(0), name))


@pytest.mark.parametrize(
    ("change", "reason"),
    [(point_outside, "other files"), (change_a_weight, "not the network's weights"), (change_a_range, "otherwise")],
)
def test_a_graph_that_is_not_the_weights_is_left_out(home, workspace, change, reason):
    file, read = file_of(home, TUMOR)
    change((model := onnx.load_from_string(read("int8.onnx"))).graph)
    version, _, notes = import_model(workspace, repacked(file, {"int8.onnx": model.SerializeToString()}))
    assert reason in notes[0] and not version.int8 and not version.weights.with_name("int8.onnx").exists()


def test_the_vessel_starters_8_bit_copy_moves_with_it(home, workspace):
    version, _, notes = import_model(workspace, file_of(home, VESSEL)[0])
    assert notes == [version.card.terms] and "Louis Collins" in notes[0]
    assert version.int8.read_bytes() == home.versions.get(VESSEL).int8.read_bytes()


def test_a_graph_is_left_out_if_its_network_cannot_have_one(home, workspace):
    starter = home.versions.get(VESSEL)
    card = starter.card.model_copy(update={"recipe": starter.card.recipe.changed(network={"norm": "instance"})})
    weights = Model(VESSEL, card.recipe, "cpu", None).serialised()
    home.versions.serve(VESSEL, home.versions.add(VESSEL, card, weights, starter.int8.read_bytes()).id)
    version, _, notes = import_model(workspace, file_of(home, VESSEL)[0])
    assert "batch norms" in notes[0] and not version.int8


def test_an_import_does_not_write_over_a_task_file_that_broke_while_serving(home, workspace):
    starter, task = home.versions.get(VESSEL), parse_task("veins", VESSEL.text)
    card = starter.card.model_copy(update={"task": task.name, "task_file": task.text, "int8_dice_lost": None})
    export_model(home.versions.add(task, card, starter.weights.read_bytes()), file := home.root.with_name("veins.zip"))
    assert task.name not in workspace.tasks.all()
    workspace.tasks.folder.mkdir(exist_ok=True)
    workspace.tasks.path_of(task.name).write_text("half = [written")
    with pytest.raises(Refusal, match=r"veins\.toml cannot be used"):
        import_model(workspace, file)
    assert workspace.tasks.path_of(task.name).read_text() == "half = [written"
