"""The peer of the serving benchmark: a plain FastAPI server of timm's networks.

timm_server.py HUB_IDS SIZES PRECISION PORT

HUB_IDS and SIZES are as for timm_peer.py. It needs fastapi and uvicorn beside timm.
"""

import io
import sys

import timm
import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image
from timm_peer import Ensemble


def main() -> None:
    sources, sizes, precision, port = sys.argv[1:]
    ensemble, app = Ensemble(sources, sizes, precision), FastAPI()
    transform = timm.data.create_transform(**ensemble.data_config)

    @torch.inference_mode()
    def predict_image(content: bytes) -> int:
        image = transform(Image.open(io.BytesIO(content)).convert("RGB"))
        return int(ensemble.compute_logits(image[None]).argmax())

    @app.post("/predict")
    async def handle_request(request: Request) -> int:
        return await run_in_threadpool(predict_image, await request.body())

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main()
