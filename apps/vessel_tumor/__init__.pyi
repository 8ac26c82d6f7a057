from vessel_tumor.errors import Refusal as Refusal
from vessel_tumor.reporting.python_api.measuring import Changes as Changes
from vessel_tumor.reporting.python_api.measuring import compare as compare
from vessel_tumor.reporting.python_api.measuring import measure as measure
from vessel_tumor.reporting.python_api.result import Result as Result
from vessel_tumor.reporting.python_api.segmenting import segment as segment

__version__: str
