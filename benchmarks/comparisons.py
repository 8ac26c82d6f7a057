"""Short runs at equal budget: the papers' ablations, more labels, and fine-tuning against starting afresh."""

from bench import Bench
from figures import Result, figure
from vessel_tumor.recipes import Adversary
from vessel_tumor.tasks import TUMOR, VESSEL

MINUTES = 2
FINE_TUNING_MINUTES = 1
ADVERSARY = Adversary(widths=(8, 16, 32), weight=0.005)
VESSEL_VARIANTS = {
    "U-Net": {"network": {"stages": 1}, "optimisation": {"adversary": None}},
    "two U-Nets": {"network": {"stages": 2}, "optimisation": {"adversary": None}},
    "Pix2Pix": {"network": {"stages": 1}, "optimisation": {"adversary": ADVERSARY}},
    "UUr-cGAN": {"network": {"stages": 2}, "optimisation": {"adversary": ADVERSARY}},
}
TUMOR_VARIANTS = {
    "nearest, elastic": {"network": {"up_sampling": "nearest"}, "augmentation": {"elastic_alpha": 100}},
    "transposed, elastic": {"network": {"up_sampling": "transposed"}, "augmentation": {"elastic_alpha": 100}},
    "nearest, no elastic": {"network": {"up_sampling": "nearest"}, "augmentation": {"elastic_alpha": 0}},
}


def vessel_ablation(bench: Bench) -> Result:
    """From the first angiogram. Its held-out slab informs the default recipe; the other angiogram does not."""
    (labelled, other), runs, figures = bench.angiograms(), {}, []
    for name, switches in VESSEL_VARIANTS.items():
        trained = bench.train("vessel-ablation", VESSEL, [labelled], MINUTES, **switches)
        runs[name] = trained.record() | {"scores": bench.score("vessel-ablation", VESSEL, trained.version, [other])}
        figures.append(figure(f"{name}, held-out slab", runs[name]["held_out"]["vessel"]))
        figures.append(figure(f"{name}, other scan", runs[name]["scores"]["mean"]["vessel"]))
    return {"figures": figures, "runs": runs}


def tumor_ablation(bench: Bench) -> Result:
    """From the first four of the pool, scored on the rest of it, so that the outcome may inform the default recipe."""
    pool, runs = bench.gliomas("pool"), {}
    for name, switches in TUMOR_VARIANTS.items():
        trained = bench.train("tumor-ablation", TUMOR, pool[:4], MINUTES, hold_out=False, **switches)
        runs[name] = trained.record() | {"scores": bench.score("tumor-ablation", TUMOR, trained.version, pool[4:])}
    return {"figures": [figure(name, run["scores"]["mean"]["whole_tumor"]) for name, run in runs.items()], "runs": runs}


def more_labels(bench: Bench) -> Result:
    """Dice on the test patients against the number of labels."""
    pool, runs = bench.gliomas("pool"), {}
    for count in (1, 4, 20):
        trained = bench.train("more-labels", TUMOR, pool[:count], MINUTES, hold_out=False)
        runs[count] = trained.record() | {
            "scores": bench.score("more-labels", TUMOR, trained.version, bench.gliomas("test"))
        }
    figures = [figure(f"{count} labels", run["scores"]["mean"]["whole_tumor"]) for count, run in runs.items()]
    return {"figures": figures, "runs": runs}


def _gain(dice: dict[str, float]) -> Result:
    return {"figures": [figure("gain over scratch", dice["starter"] - dice["scratch"], least=0.001)], "dice": dice}


def tumor_fine_tuning(bench: Bench) -> Result:
    """From a starter that has seen neither the cases that are labelled nor those that are scored."""
    pool, dice = bench.gliomas("pool"), {}
    starter = bench.train("small-starter", TUMOR, pool[4:], 2 * MINUTES, hold_out=False).version
    for start, parent in (("starter", starter), ("scratch", None)):
        trained = bench.train("fine-tuning", TUMOR, pool[:4], FINE_TUNING_MINUTES, parent=parent, hold_out=False)
        means = bench.score("fine-tuning", TUMOR, trained.version, bench.gliomas("test"))["mean"]
        dice[start] = sum(means[region] for region in TUMOR.regions) / len(TUMOR.regions)
    return _gain(dice)


def vessel_fine_tuning(bench: Bench) -> Result:
    """From the first angiogram's model, scored on the second's held-out slab."""
    (first, second), dice = bench.angiograms(), {}
    for start, parent in (("starter", bench.trained(f"from-{first.id}", VESSEL)), ("scratch", None)):
        trained = bench.train("vessel-fine-tuning", VESSEL, [second], FINE_TUNING_MINUTES, parent=parent)
        dice[start] = trained.version.card.scores["vessel"]
    return _gain(dice)
