"""The commands other than training. `finetune NAME` calls `run_NAME` with a validated Config."""

import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path

from finetune._internal.console import format_size, format_table, log
from finetune._internal.files import check_output, read_json, write_json, write_output
from finetune.api import Run, embed
from finetune.api.job import prepare_dataset, read_labels, run_job
from finetune.artifacts.metadata import ModelMetadata
from finetune.artifacts.run_directory import find_run
from finetune.backbones.hub import BUILTIN_MODELS
from finetune.cache.backbones import get_backbone_cache_config
from finetune.cache.shards import KINDS, Cache, open_cache_or_temporary
from finetune.cli.prediction import write_prediction_table
from finetune.config.compose import load_model_config
from finetune.config.schema import Config
from finetune.data.readers.labeled import is_demo
from finetune.errors import FinetuneError, import_extra
from finetune.evaluation.comparison import format_comparison
from finetune.inference.exported import load_export
from finetune.inference.predictor import Predictor
from finetune.planning.hardware import detect_hardware
from finetune.planning.resolve import resolve_plan
from finetune.reporting.summary import print_summary
from finetune.reporting.verdict import describe_metrics
from finetune.training.backbones import (
    load_backbone,
    plan_embedding_backbone,
    plan_explicit_backbone,
)

_MAX_USAGE_LINES = 70
# Building every graph would take TensorFlow many seconds. A test compares this file with them.
MODEL_SUMMARIES_PATH = Path(__file__).with_name("model_summaries.json")


def _open_run(config: Config) -> Run:
    run = Run(find_run(str(config.run), config.cache))
    if config.run == "latest":
        log.info(f"Using {run.path}")
    return run


def run_resume(config: Config) -> None:
    directory = find_run(str(config.run), config.cache, finished=False)
    if directory.finished:
        print_summary(Run(directory))
        return
    saved = directory.read_config()
    run_job(replace(saved, cache=config.cache) if config.cache.dir else saved, directory.path)


def run_inspect(config: Config) -> None:
    from finetune.reporting.inspection import draw_batch, format_inventory  # imports OpenCV

    path = Path(config.output or "batch.png").absolute()
    check_output(path, [".png"])
    with Cache(config.cache) as cache:
        task, index, summary = read_labels(config, cache)
        # A built-in model can be planned without downloading its weights.
        backbone = plan_explicit_backbone(config.model, pretrained=bool(config.model.weights))
        plan = resolve_plan(config, summary, detect_hardware(), backbone)
        dataset = prepare_dataset(config, plan, task, index, cache, None)
        print(format_inventory(task, dataset), plan.describe(), sep="\n")
        draw_batch(task, dataset, plan.augment if plan.is_fine_tuned else None, path)
    log.info(f"One preprocessed training batch: {path}")


def run_predict(config: Config) -> None:
    write_prediction_table(_open_run(config), config)


def run_serve(config: Config) -> None:
    import_extra("python_multipart", "serve")
    server = import_extra("finetune.serving.server", "serve")
    run = _open_run(config) if config.run else None

    def load_model() -> tuple[ModelMetadata, Predictor]:
        if config.export or not run:
            predictor, saved = load_export(path := Path(str(config.export)), run)
            metadata = ModelMetadata.from_json(saved, path)
        else:
            # On a CPU, half precision would need TensorFlow, which takes seconds to start.
            is_float32 = not run.metadata.int8_margin and not detect_hardware().gpu_count
            precision = "float32" if config.precision == "auto" and is_float32 else config.precision
            metadata, predictor = run.metadata, run.get_predictor(precision, config.cache)
        return metadata.set_min_confidence(config.min_confidence), predictor

    server.run_server(load_model, config.host or "127.0.0.1", config.port)


def run_evaluate(config: Config) -> None:
    run = _open_run(config)
    if is_demo(config.data):
        raise FinetuneError("evaluate needs labeled images. Set data.path=PATH.")
    if config.output:
        check_output(Path(config.output), [".json"], [config.data.path])
    metrics = run.evaluate(None, config)
    lines = describe_metrics(run.task, "Overall" if metrics["held_out"] else "Training", metrics)
    if not metrics["held_out"]:
        lines.append("Every image overlaps training, so this is no estimate for new images.")
    print(format_table(run.task.format_details(metrics)), *lines, sep="\n")
    if config.output:
        with write_output(Path(config.output)) as temporary_path:
            write_json(temporary_path, metrics)


def run_compare(config: Config) -> None:
    run, other = _open_run(config), _open_run(replace(config, run=config.against))
    if config.output:
        check_output(Path(config.output), [".json"], [config.data.path])
    comparison = run.compare(other, None, config)
    print(format_comparison(comparison))
    if config.output:
        with write_output(Path(config.output)) as temporary_path:
            write_json(temporary_path, comparison)
        log.info(f"Per-class and per-image differences: {config.output}")


def run_explain(config: Config) -> None:
    _open_run(config).explain(str(config.images), str(config.output), config.label, config)


def run_threshold(config: Config) -> None:
    _open_run(config).threshold(
        str(config.output),
        label=config.label,
        other_than=config.other_than,
        min_recall=config.min_recall,
        min_precision=config.min_precision,
        false_positive_rate=config.false_positive_rate,
        cache=config.cache,
    )


def run_embed(config: Config) -> None:
    embed(str(config.images), str(config.output), config)


def run_export(config: Config) -> None:
    format, output = str(config.format), str(config.output)
    precision = "float32" if config.precision == "auto" else config.precision
    run = _open_run(config)
    result = run.export(format, output, precision, config.images, config.cache, config.unfamiliar)
    usage = result["usage"]
    if usage.count("\n") > _MAX_USAGE_LINES:
        usage = 'Run the Python lines under "usage" in the export\'s finetune.json.'
    files = filter(Path.is_file, [Path(output), *Path(output).rglob("*")])
    log.info(
        f"Wrote {output} ({format_size(sum(file.stat().st_size for file in files))}). It agrees "
        f"with the run on {result['agreement']:.1%} of {result['photos']} images. "
        f"To run the model file PATH on the image file PHOTO:\n\n{usage}"
    )


def run_convert(config: Config) -> None:
    path = Path(str(config.output))
    check_output(path, [".keras"], [config.model.path, config.model.weights])
    backbone = load_backbone(plan := plan_embedding_backbone(config.model))
    from finetune.artifacts.saving import save_keras
    from finetune.backbones.references import verify_backbone

    result = verify_backbone(backbone)
    with write_output(path) as temporary_path:
        save_keras(backbone.build_model(plan.model.name), temporary_path)
    log.info(f"Wrote {path}, from {plan.size}-pixel RGB (0-255) to pooled features; {result}.")


def run_models(_: Config) -> None:
    summaries = read_json(MODEL_SUMMARIES_PATH)
    for name in BUILTIN_MODELS:
        summary, weights = summaries[name], load_model_config(name).pretrained
        print(
            f"{name}: {summary['parameters'] / 1e6:.1f}M parameters, "
            f"{summary['multiply_adds'] / 1e9:.1f}G multiply-adds at {weights.size} pixels\n"
            f"  {weights.source} ({weights.licence})"
        )
        print(*textwrap.wrap(f"  blocks: {' '.join(summary['blocks'])}", 94), sep="\n    ")
    print("keras: a custom model.path=FILE.keras, or model.application=NAME")


def run_cache(config: Config) -> None:
    with (
        Cache(config.cache) as cache,
        open_cache_or_temporary(get_backbone_cache_config()) as shared,
    ):
        if config.clear:
            cache.evict_shards(0)
            shared.evict_shards(0)
        sizes: Counter[str] = Counter()
        for path, stat in cache.list_shards().items():
            sizes[path.parts[-3]] += stat.st_size
        print(f"{cache.root}: {format_size(sizes.total())} of {format_size(cache.budget)}")
        print(format_table([(f"  {kind}", format_size(sizes[kind])) for kind in KINDS]))
        print(f"{shared.root}: {format_size(shared.get_used_bytes())} of converted backbones")
    if not config.clear:
        print("To delete everything that no running job is using, add clear=true.")
