"""Serves a linear model of 224x224 images on MLServer, for `adapters.py served` and `grpc`."""

import json
import os
import sys
from pathlib import Path

RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

WEIGHTS = np.random.default_rng(0).normal(size=(3 * 224 * 224, 10)).astype("f") / 100

class Linear(MLModel):
    async def predict(self, request):
        images = NumpyCodec.decode_input(request.inputs[0])
        scores = NumpyCodec.encode_output("scores", images.reshape(len(images), -1) @ WEIGHTS)
        return InferenceResponse(model_name=self.name, outputs=[scores])
"""
SETTINGS = {"host": "127.0.0.1", "debug": False, "metrics_endpoint": None, "parallel_workers": 0}
INPUT = {"name": "image", "datatype": "FP32", "shape": [-1, 3, 224, 224]}
MODEL = {"name": "net", "implementation": "runtime.Linear", "inputs": [INPUT]}

if __name__ == "__main__":
    root, port = Path(__file__).resolve().parents[1], int(sys.argv[1])
    (folder := root / "build/mlserver").mkdir(parents=True, exist_ok=True)
    ports = {"http_port": port, "grpc_port": port + 1}
    (folder / "settings.json").write_text(json.dumps(SETTINGS | ports))
    (folder / "model-settings.json").write_text(json.dumps(MODEL))
    (folder / "runtime.py").write_text(RUNTIME)
    os.chdir(folder)
    os.execv(root / ".venv-mlserver/bin/mlserver", ["mlserver", "start", "."])
