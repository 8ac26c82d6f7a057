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
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args

DATASET = 1
CONFIGURATION = "3d_fullres"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TIMED_PATCHES = 2


def planned_trainer():
    extract_fingerprints([DATASET], num_processes=1, check_dataset_integrity=True, verbose=False)
    plan_experiments([DATASET])
    preprocess([DATASET], configurations=[CONFIGURATION], num_processes=[1])
    return get_trainer_from_args(str(DATASET), CONFIGURATION, "all", device=DEVICE)


def predictor_of(trainer):
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=DEVICE, allow_tqdm=False)
    network = trainer.network.eval()
    predictor.manual_initialization(
        network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [network.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        None,
    )
    return predictor


def train_and_predict(order):
    trainer = planned_trainer()
    if DEVICE.type == "cpu":
        # Its dozen loading processes would take the cores from training.
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer.on_train_start()
    trainer.network.train()
    budget, started, steps = 60 * order["minutes"], time.monotonic(), 0
    while (spent := time.monotonic() - started) < budget:
        trainer.lr_scheduler.step(trainer.num_epochs * spent / budget)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    predictor_of(trainer).predict_from_files_sequential(order["scans"], order["masks"])
    return {"steps": steps, "training_seconds": spent, "patch": trainer.configuration_manager.patch_size}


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
