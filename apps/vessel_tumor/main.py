"""What `monailabel start_server --app` loads."""

import sys
from pathlib import Path

# The launcher puts only this folder on the path, and the package needs the one above.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from vessel_tumor.server.monailabel.app import VesselTumorApp

__all__ = ["VesselTumorApp"]
