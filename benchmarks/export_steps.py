"""Write the ONNX steps of the default recipes' networks into the package. Run it after changing a network's code."""

from vessel_tumor.learning.graphs import SHIPPED_STEPS, steps_file
from vessel_tumor.learning.torch_networks import exported_without_weights
from vessel_tumor.recipes import CoarseStage, Network
from vessel_tumor.tasks import BUILT_IN

RECIPES = [recipe for task in BUILT_IN.values() for name, recipe in task.recipes.items() if name != "paper"]
SHIPPED: list[Network | CoarseStage] = [
    *dict.fromkeys(settings for recipe in RECIPES for settings in (recipe.network, recipe.coarse) if settings)
]


def main() -> None:
    SHIPPED_STEPS.mkdir(exist_ok=True)
    for path in SHIPPED_STEPS.glob("*.onnx"):
        path.unlink()
    for settings in SHIPPED:
        steps_file(settings).write_bytes(exported_without_weights(settings))
        print(f"Wrote {steps_file(settings).name}")


if __name__ == "__main__":
    main()
