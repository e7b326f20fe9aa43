"""Imports OpenCV and restores LD_LIBRARY_PATH, which it changes and subprocesses inherit."""

import os

_SEARCH_PATH = "LD_LIBRARY_PATH"
_original_value = os.environ.get(_SEARCH_PATH)

import cv2  # noqa: E402

if _original_value is None:
    os.environ.pop(_SEARCH_PATH, None)
else:
    os.environ[_SEARCH_PATH] = _original_value

__all__ = ["cv2"]
