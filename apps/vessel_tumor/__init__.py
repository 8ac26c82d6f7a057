"""Brain vessel and glioma segmentation for MONAI Label. Research software, not a medical device."""

import importlib

__version__ = "0.6.0"
# Each name's module is loaded on first use: their libraries take seconds, and every command imports this package.
# __init__.pyi gives type checkers the same names.
_MODULES = {
    "Changes": "reporting.python_api.measuring",
    "Refusal": "errors",
    "Result": "reporting.python_api.result",
    "compare": "reporting.python_api.measuring",
    "measure": "reporting.python_api.measuring",
    "segment": "reporting.python_api.segmenting",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
