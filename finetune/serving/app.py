"""The routes of the server."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse

from finetune._internal.parallel import count_cores
from finetune.artifacts.metadata import ModelMetadata
from finetune.data.images.errors import UnreadableImageError, limit_image_size
from finetune.errors import FinetuneError
from finetune.inference.prediction import create_prediction, predict_batch
from finetune.inference.predictor import Predictor
from finetune.serving.batching import Batcher
from finetune.serving.uploads import Upload, UploadReader

MAX_PIXELS = 64_000_000  # a few kilobytes of PNG can hold this many, which take 256 MB to decode
_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _BINARY}}}
_REQUEST_BODY = {
    "required": True,
    "content": {"image/*": {"schema": _BINARY}, "multipart/form-data": {"schema": _FORM}},
}
_ERRORS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form has no file or too many, or top_k does not suit the task."},
    408: {"description": "The body did not arrive in time."},
    413: {"description": "The body is too large."},
    422: {"description": "No image can be read, or a parameter is invalid."},
    503: {"description": "The queue is full."},
}


def create_app(metadata: ModelMetadata, predictor: Predictor) -> FastAPI:
    task, reader = metadata.task, UploadReader()
    batcher = Batcher(partial(predict_batch, predictor), metadata.decoder.geometry.batch_size)
    decoding_pool = ThreadPoolExecutor(min(count_cores(), 8))

    @asynccontextmanager
    async def run_batcher(_: FastAPI) -> AsyncIterator[None]:
        with limit_image_size(MAX_PIXELS), decoding_pool:
            batching = asyncio.create_task(batcher.process_batches())
            yield
            batching.cancel()

    # FastAPI's documentation pages would load scripts from the internet.
    app = FastAPI(title="finetune", lifespan=run_batcher, docs_url=None, redoc_url=None)

    def create_record(*args: Any) -> dict[str, Any]:
        return task.to_record(create_prediction(task, *args))

    async def predict_upload(upload: Upload, top_k: int) -> dict[str, Any]:
        run_in_pool = partial(asyncio.get_running_loop().run_in_executor, decoding_pool)
        try:
            pixels, size, _ = await run_in_pool(metadata.decoder.decode_input, upload.content)
        except UnreadableImageError as error:
            return create_record(upload.name, str(error), top_k)
        args = upload.name, await batcher.submit_image(pixels), top_k, size
        # A full-size mask takes long enough to delay the other requests.
        return await run_in_pool(create_record, *args) if task.is_dense else create_record(*args)

    @app.post("/predict", openapi_extra={"requestBody": _REQUEST_BODY}, responses=_ERRORS)
    async def predict_images(
        request: Request, top_k: Annotated[int, Query(ge=1)] = 1
    ) -> dict[str, list[dict[str, Any]]]:
        """Predict the image in the body, or each file of a multipart form, in order."""
        try:
            task.get_columns(top_k)
        except FinetuneError as error:
            raise HTTPException(400, str(error)) from None
        async with reader.read_uploads(request) as uploads:
            predictions = await asyncio.gather(*(predict_upload(item, top_k) for item in uploads))
        if all(prediction["error"] for prediction in predictions):
            raise HTTPException(422, "{path}: {error}".format(**predictions[0]))
        return {"predictions": predictions}

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        """The port accepts requests only once the model is loaded."""
        return {"status": "ok"}

    @app.get("/metadata")
    async def get_metadata() -> dict[str, Any]:
        """The task, its outputs and the preprocessing, as in model.json."""
        # The description of the weights may hold a local path.
        return {k: v for k, v in metadata.to_json().items() if k not in ("weights", "backbones")}

    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    async def get_page() -> str:
        return page

    return app
