"""Runs in nnU-Net's own environment, on a dataset that is laid out under $nnUNet_raw.

The plan, network, loss, augmentation and sliding window are nnU-Net's. Only the schedule is changed: it runs by the
clock, where nnU-Net's runs for 250,000 steps.
"""

import argparse
import json
import os
import time
from importlib.metadata import version
from pathlib import Path

import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments, preprocess
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

DATASET = 1
CONFIGURATION = "3d_fullres"
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
PROCESSES = min(4, torch.get_num_threads())
TIMED_PATCHES = 2


def planned_trainer():
    fingerprint = DatasetFingerprintExtractor(DATASET, PROCESSES)
    # Its hundred million samples are slow to gather, and only CT is scaled by them.
    fingerprint.num_foreground_voxels_for_intensitystats = 100_000
    fingerprint.run()
    plan_experiments([DATASET])
    preprocess([DATASET], configurations=[CONFIGURATION], num_processes=[PROCESSES])
    return get_trainer_from_args(str(DATASET), CONFIGURATION, "all", device=DEVICE)


def predictor_of(trainer, *, mirroring=False):
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=DEVICE, allow_tqdm=False)
    network = trainer.network.eval()
    predictor.manual_initialization(
        network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [network.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        trainer.inference_allowed_mirroring_axes,
    )
    return predictor


def train(trainer, budget):
    """Train for `budget` seconds after the first step, in which cuDNN tunes its kernels."""
    torch.backends.cudnn.benchmark = True
    trainer.network.train()
    trainer.train_step(next(trainer.dataloader_train))
    started, losses, waited = time.monotonic(), [], 0.0
    while (spent := time.monotonic() - started) < budget:
        trainer.lr_scheduler.step(trainer.num_epochs * spent / budget)
        batch = next(trainer.dataloader_train)
        waited += time.monotonic() - started - spent
        losses.append(round(float(trainer.train_step(batch)["loss"]), 3))
    return {"steps": 1 + len(losses), "training_seconds": spent, "waiting_seconds": waited, "losses": losses[::10]}


def train_and_predict(order):
    started, trainer = time.monotonic(), planned_trainer()
    if not ON_GPU:
        # Its dozen loading processes would take the cores from training.
        os.environ.setdefault("nnUNet_n_proc_DA", "0")
    trainer.disable_checkpointing = True
    trainer.on_train_start()
    run = {
        "preparing_seconds": time.monotonic() - started,
        "patch": trainer.configuration_manager.patch_size,
        "batch": trainer.batch_size,
        "loading_processes": get_allowed_n_proc_DA(),
        "mirroring": ON_GPU,
    }
    run |= train(trainer, 60 * order["minutes"])
    print(f"nnU-Net: {json.dumps(run)}", flush=True)
    trainer.on_train_end()
    # On a CPU, mirroring would take longer than the training did.
    predictor_of(trainer, mirroring=ON_GPU).predict_from_files(
        order["scans"],
        order["masks"],
        num_processes_preprocessing=PROCESSES,
        num_processes_segmentation_export=PROCESSES,
    )
    return run


def untrained_predictor():
    """Time does not depend on the weights."""
    trainer = planned_trainer()
    trainer.initialize()
    return predictor_of(trainer)


def time_whole(order):
    predictor = untrained_predictor()
    started = time.monotonic()
    predictor.predict_from_files_sequential(order["scans"], order["masks"])
    return {"seconds": time.monotonic() - started, "patch": predictor.configuration_manager.patch_size}


@torch.inference_mode()
def time_patches(order):
    """The network's time alone for a volume of `shape`, scaled from a few patches after one to warm up."""
    predictor = untrained_predictor()
    size = predictor.configuration_manager.patch_size
    shape = [order["shape"][axis] for axis in predictor.plans_manager.transpose_forward]
    patches = len(predictor._internal_get_sliding_window_slicers(tuple(map(max, shape, size))))
    patch = torch.randn(1, 1, *size, device=DEVICE)
    predictor.network(patch).cpu()
    started = time.monotonic()
    for _ in range(TIMED_PATCHES):
        predictor.network(patch).cpu()
    seconds = (time.monotonic() - started) / TIMED_PATCHES * patches
    return {"seconds": seconds, "patch": size, "patches": patches, "timed_patches": TIMED_PATCHES}


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (train_and_predict, time_whole, time_patches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("order", type=json.loads)
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    result = jobs[args.job](args.order) | {"nnunetv2": version("nnunetv2"), "device": DEVICE.type}
    args.result.write_text(json.dumps(result))
