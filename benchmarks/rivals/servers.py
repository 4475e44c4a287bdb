"""Serve the zoo model in the working directory with FastAPI or LitServe, configured as in their tutorials.

Usage: servers.py {fastapi,fastapi_async,litserve} PORT [BATCH_TIMEOUT]
"""

import base64
import io
import sys
from pathlib import Path

import litserve
import uvicorn
from fastapi import FastAPI
from PIL import Image

import zoo
from zoo.preprocessing import Images


def load_model():
    return zoo.load(next(Path("runs").rglob("best.ckpt")))


def decode_inputs(model, inputs: list) -> list:
    """Return `inputs`, decoded from base64 if `model` takes images."""
    if isinstance(model.data_spec.inputs, Images):
        return [Image.open(io.BytesIO(base64.b64decode(encoded))) for encoded in inputs]
    return inputs


class BatchedAPI(litserve.LitAPI):
    """Predicts a batch of requests, each of which has one input."""

    def setup(self, device) -> None:
        self.model = load_model()

    def decode_request(self, request):
        return decode_inputs(self.model, request["inputs"])[0]

    def batch(self, inputs):
        return inputs

    def predict(self, inputs):
        return self.model.predict(inputs)

    def encode_response(self, output):
        return {"predictions": [output]}


def create_app(is_async: bool) -> FastAPI:
    app = FastAPI()
    model = load_model()

    def predict(body: dict):
        return {"predictions": model.predict(decode_inputs(model, body["inputs"]))}

    async def predict_async(body: dict):
        return predict(body)

    app.post("/predict")(predict_async if is_async else predict)
    return app


if __name__ == "__main__":
    server_kind = sys.argv[1]
    options = {"host": "127.0.0.1", "port": int(sys.argv[2])}
    if server_kind == "litserve":
        api = BatchedAPI(max_batch_size=32, batch_timeout=float(sys.argv[3]))
        server = litserve.LitServer(api, accelerator="cpu")
        server.run(**options, log_level="warning", generate_client_file=False)
    else:
        uvicorn.run(create_app(server_kind == "fastapi_async"), **options, log_level="warning")
