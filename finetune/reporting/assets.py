"""The report's content that needs the images: from the dataset, or from a previous report."""

import base64
import io
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from finetune._internal.parallel import map_in_parallel
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saved_run import SavedRun
from finetune.artifacts.scores import is_file_unchanged
from finetune.cache.shards import hash_value
from finetune.data.dataset import Dataset
from finetune.data.images.errors import UnreadableImageError
from finetune.data.index import Sample
from finetune.planning.plan import Plan
from finetune.reporting.next_step import format_retrain_command

_MAX_DUPLICATE_PAIRS = 6
# The review holds the disputed labels: at least 8, and at most 6% of all labels, within a range.
_MIN_REVIEW_SIZE, _MAX_REVIEW_FRACTION, _REVIEW_LIMIT_RANGE = 8, 0.06, (60, 400)
_REVIEW_IMAGE_SIZE, _PREVIEW_SIZE, _THUMBNAIL_SIZE = 512, 256, 128  # pixels
_latest_thumbnails: dict[bytes, str] = {}  # by content; a sweep's next trial shows most of them too


class ReportAssets(NamedTuple):
    root: str  # the common directory of all images
    training_count: int
    duplicate_pairs: list[tuple[list[str], list[str]]]  # the captions and previews of each
    review: dict[str, Any]  # the data of the page's scripts
    retrain_command: str
    create_previews: Callable[[Sequence[Sample]], list[str]]
    create_thumbnails: Callable[[Sequence[Sample]], list[str]]


def collect_assets(
    directory: RunDirectory, plan: Plan, dataset: Dataset, result: TrainingResult
) -> ReportAssets:
    prefix = os.path.commonprefix([s.name for s in dataset.index.samples])  # noqa: RUF071
    root = prefix[: max(map(prefix.rfind, "/\\")) + 1]  # not every name is a path
    preview = partial(_create_previews, dataset, size=_PREVIEW_SIZE)
    pairs = [
        ([f"{sample.split}: {sample.name.removeprefix(root)}" for sample in pair], preview(pair))
        for pair in list(dataset.overlap.items())[:_MAX_DUPLICATE_PAIRS]
    ]
    count = len(dataset.train) + len(dataset.val) * (result.out_of_fold and plan.split.out_of_fold)
    command = format_retrain_command(directory, plan, "data.corrections", directory.corrections)
    review = _create_review(directory, dataset, result)
    thumbnails = partial(_create_thumbnails, dataset)
    if result.draw_overlay:
        preview = partial(
            _create_previews, dataset, size=_REVIEW_IMAGE_SIZE, draw=result.draw_overlay
        )
    return ReportAssets(root, count, pairs, review, command, preview, thumbnails)


def read_report_assets(run: SavedRun, plan: Plan, directory: RunDirectory) -> ReportAssets | None:
    """Return the assets for a run in `directory` that derives from `run`, if that has a report."""
    from bs4 import BeautifulSoup

    report = run.directory.report
    page = BeautifulSoup(report.read_bytes() if report.exists() else "", "html.parser")
    if not (data := page.select_one("#data")) or not (section := page.select_one("#review")):
        return None
    review = json.loads(str(data.string))
    thumbnails = review.get("thumbnails", {})
    embedded = thumbnails | {row["path"]: row["picture"] for row in review["suspects"]}

    def create_preview(sample: Sample, size: int = _PREVIEW_SIZE) -> str:
        with suppress(UnreadableImageError):
            if is_file_unchanged(sample):
                image = run.metadata.decoder.create_preview(sample.name, size)
                return to_data_url(image, "jpeg")
        return embedded.get(sample.name) or to_data_url(Image.new("L", (4, 3), "silver"), "png")

    def create_previews(samples: Sequence[Sample]) -> list[str]:
        return [*map(create_preview, samples)]

    def create_thumbnails(samples: Sequence[Sample]) -> list[str]:
        return [thumbnails.get(s.name) or create_preview(s, _THUMBNAIL_SIZE) for s in samples]

    pairs = [
        ([x.get_text() for x in pair.select("small")], [str(x["src"]) for x in pair.select("img")])
        for pair in page.select(".pairs figure")
    ]
    count = sum(row["split"] == "train" for row in run.directory.read_split_rows())
    command = format_retrain_command(run.directory, plan, "data.corrections", directory.corrections)
    root = str(section["data-root"])
    return ReportAssets(root, count, pairs, review, command, create_previews, create_thumbnails)


def _create_review(
    directory: RunDirectory, dataset: Dataset, result: TrainingResult
) -> dict[str, Any]:
    task, issues = result.network.task, result.label_issues
    limit = int(np.clip(_MAX_REVIEW_FRACTION * len(issues), *_REVIEW_LIMIT_RANGE))
    shown = issues[: max(_MIN_REVIEW_SIZE, min(sum(issue.odds > 1 for issue in issues), limit))]
    disputed = [(i.sample, str(i.sample.target), i.suggested, i.reason) for i in shown]
    queries = [(query.sample, None, query.suggested, "") for query in result.label_queries]
    # While most images have no label, labeling them gains more than correcting the others.
    entries = (
        [*queries, *disputed] if len(dataset.unlabeled) > len(issues) else [*disputed, *queries]
    )
    samples = [sample for sample, *_ in entries]
    urls = _create_previews(dataset, samples, _REVIEW_IMAGE_SIZE, result.draw_overlay)
    return {
        "key": hash_value(
            [str(directory.path), [(s.name, label) for s, label, *_ in entries]]
        ).hex(),
        "editor": task.diagnostics.editor,
        "names": task.classes,
        "ranked": len(issues),
        "earlier": list(dataset.index.corrections.items()),
        "suspects": [
            {"path": sample.name, "label": label, "picture": url}
            | {"suggested": suggested, "reason": reason}
            for (sample, label, suggested, reason), url in zip(entries, urls, strict=True)
        ],
    }


def _create_previews(
    dataset: Dataset,
    samples: Sequence[Sample],
    size: int,
    draw: Callable[[Sample, Image.Image], Image.Image] | None = None,
) -> list[str]:
    """Decode the source files, since the cached pixels are small and have lost their aspect."""

    def create_preview(sample: Sample) -> str:
        try:
            image = dataset.image_cache.decoder.create_preview(sample.source, size)
            image = draw(sample, ImageOps.contain(image, (size, size))) if draw else image
        except UnreadableImageError:  # a file that was moved during the run must not fail it
            image = Image.fromarray(dataset.image_cache.read_thumbnails([sample])[0])
        return to_data_url(image, "jpeg")

    return list(chain.from_iterable(map_in_parallel(create_preview, samples, 4)))


def _create_thumbnails(dataset: Dataset, samples: Sequence[Sample]) -> list[str]:
    """Use the cached pixels where possible, since decoding hundreds of files takes seconds."""
    if dataset.image_cache.is_uncached:
        return _create_previews(dataset, samples, _THUMBNAIL_SIZE)
    image_cache, urls = dataset.image_cache, dict[Sample, str]()
    keys = {
        s: hash_value([image_cache.cache_inputs, image_cache.get_key(s).hex()]) for s in samples
    }
    urls |= {s: url for s, key in keys.items() if (url := _latest_thumbnails.get(key))}
    for batch in batched([sample for sample in samples if sample not in urls], 32, strict=False):
        for sample, pixels in zip(batch, image_cache.read_scaled(batch), strict=True):
            image = Image.fromarray(pixels)
            image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX)
            urls[sample] = to_data_url(image, "jpeg")
    _latest_thumbnails.clear()
    _latest_thumbnails.update({keys[sample]: url for sample, url in urls.items()})
    return [urls[sample] for sample in samples]


def to_data_url(image: Image.Image, format: str) -> str:
    image.save(encoded := io.BytesIO(), format)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
