"""Reads the images of a request, within limits on its size and on all pending requests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

MAX_BODY_BYTES = 100_000_000
MAX_FILES = 256
MAX_PENDING_IMAGES, MAX_PENDING_BYTES = 1024, 1_000_000_000
UPLOAD_TIMEOUT_SECONDS = 120


class Upload(NamedTuple):
    name: str  # only echoed in the response, and never opened
    content: bytes


class UploadReader:
    """Counts what the pending requests hold, so that memory stays bounded under any load."""

    def __init__(self) -> None:
        self._image_count = self._byte_count = 0

    @asynccontextmanager
    async def read_uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yield the request's body or its multipart files. They are pending until the exit."""
        image_count = byte_count = 0

        def reserve_capacity(new_images: int, new_bytes: int) -> None:
            nonlocal image_count, byte_count
            image_count, byte_count = image_count + new_images, byte_count + new_bytes
            self._image_count += new_images
            self._byte_count += new_bytes
            _check_body_size(byte_count)
            if self._image_count > MAX_PENDING_IMAGES or self._byte_count > MAX_PENDING_BYTES:
                raise HTTPException(503, "the queue is full. Retry later.", {"Retry-After": "1"})

        async def receive_chunk() -> Message:
            message = await request.receive()
            reserve_capacity(0, len(message.get("body", b"")))
            return message

        try:
            reserve_capacity(1, 0)
            _check_body_size(int(request.headers.get("content-length", 0)))
            uploads = await _parse_body(Request(request.scope, receive_chunk))
            reserve_capacity(len(uploads) - 1, 0)
            yield uploads
        finally:
            self._image_count -= image_count
            self._byte_count -= byte_count


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body exceeds the limit of {MAX_BODY_BYTES // 10**6} MB.")


async def _parse_body(request: Request) -> list[Upload]:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/"):
                return [Upload("image", await request.body())]
            async with request.form(max_files=MAX_FILES) as form:
                files = (value for _, value in form.multi_items() if isinstance(value, UploadFile))
                uploads = [Upload(file.filename or "image", await file.read()) for file in files]
    except TimeoutError, ClientDisconnect:
        message = f"the body was not complete within {UPLOAD_TIMEOUT_SECONDS} seconds."
        raise HTTPException(408, message) from None
    if not uploads:
        raise HTTPException(400, "the form has no file. With curl, write -F file=@image.jpg.")
    return uploads
