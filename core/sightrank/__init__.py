"""What training and serving must agree on, and the HTTP client (`sightrank.client`)."""

import os

# ONNX Runtime reports usage to Microsoft unless this is set before its first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
