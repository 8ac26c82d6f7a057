from vessel_tumor.errors import Refusal as Refusal
from vessel_tumor.reporting.python_api.result import Result as Result
from vessel_tumor.reporting.python_api.segmenting import segment as segment

__version__: str
