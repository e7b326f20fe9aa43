"""Parses the arguments and dispatches a command. Imports are local so that errors show at once."""

import gc
import os
import signal
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from finetune.errors import FinetuneError, create_unknown_value_error, get_user_message

_CONFIG_DIR_FLAGS = ("-cd", "--config-dir")
_FLAGS_WITH_VALUE = ("-c", "--cfg", "-p", "--package", *_CONFIG_DIR_FLAGS)
HELP = """\
finetune: transfer learning, from labeled images to an evaluated, deployable Keras model.

  finetune                                       train on the built-in demo dataset
  finetune data.path=images/                     class directories, a table, an archive or shards
  finetune data.path=bottle/                     normal images, masks or boxes select their task
  finetune data.path=images/ preset=quick        or preset=best, or time_limit=SECONDS
  finetune data.path=images/ model=inception recipe=full train.epochs=10     fine-tune every layer
  finetune -m data.path=images/ train.lr=1e-4,3e-4     a hyperparameter sweep of the learning rate
  finetune resume   run=DIR
  finetune inspect  data.path=images/            data issues, class counts, the plan and one batch
  finetune predict  run=DIR images=PATH [output=labels.csv top_k=3 export=FILE fps=2 maps=DIR2]
  finetune evaluate run=DIR data.path=PATH [output=metrics.json export=FILE]
  finetune serve    run=DIR|export=FILE [host=127.0.0.1 port=8000]
  finetune explain  run=DIR images=PATH output=heatmaps/
  finetune threshold run=DIR label=NAME|other_than=NAME min_recall=0.98|min_precision= output=DIR2
  finetune threshold run=DIR false_positive_rate=0.01 output=DIR2      for anomaly detection
  finetune compare  run=DIR against=DIR2 [data.path=PATH output=comparison.json]
  finetune embed    model=NAME|run=DIR images=PATH output=features.h5 [layer=BLOCK pool=false]
  finetune export   run=DIR format=savedmodel|litert|onnx output=PATH [precision=int8]
  finetune convert  model=NAME model.weights=FILE_OR_HUB_ID output=backbone.keras
  finetune models                                backbones, their blocks and licenses
  finetune cache    [clear=true]

  model=    auto (default) resnet18 resnet50 inception mobilenet efficientnet convnext dinov2 keras
  recipe=   auto (default); probe (a linear probe); tail, refine or full (fine-tuning); scratch
  task=     auto (default) {tasks}
  augment=  photos (default) overhead unmirrored none
  data=     imagenette, or tfds with data.name=NAME
  model.weights=HUB_ID    data.fold=N (cross-validation)    profile=on (TensorBoard)
  hydra.run.dir=DIR       cache.dir=DIR                     run=latest    tracker=mlflow

`finetune --cfg job` prints every setting, and docs/configuration.md explains them.
"""


def main() -> None:
    args = sys.argv[1:]
    if {"-h", "--help", "help"} & {*args}:
        from finetune.tasks import TASKS

        print(HELP.format(tasks=" ".join(TASKS)), end="")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        dispatch_command(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        sys.exit(f"error: {message}")
    finally:
        gc.freeze()  # Collecting TensorFlow's objects would delay the exit by half a second.


def dispatch_command(args: list[str]) -> None:
    """Run the command that `args` name, which is `train` if they start with a setting."""
    from finetune._internal.tensorflow_setup import claim_process
    from finetune.cli.sweep import run_sweep, run_trial
    from finetune.config.commands import COMMANDS, check_settings
    from finetune.config.compose import compose_config, get_run_path, run_hydra, to_config

    claim_process()
    name = args.pop(0) if args and "=" not in args[0] and args[0][0] not in "-~" else "train"
    if name not in COMMANDS:
        if Path(name).exists():
            raise FinetuneError(f"to train on {name}, write it as a setting: data.path={name}")
        raise create_unknown_value_error("command", name, COMMANDS)
    flags, overrides = _split_flags(
        arg for arg in args if arg not in ("-r", "--run")
    )  # the default
    check_settings(name, overrides)
    if flags and name != "train":
        raise FinetuneError(f"{name} takes key=value settings, and no {flags[0]}.")
    directory = next((value for flag, value in pairwise(flags) if flag in _CONFIG_DIR_FLAGS), None)
    sweep = bool({"-m", "--multirun"} & {*flags})
    composed = compose_config(overrides, sweep, directory)
    is_info_only = {"-c", "--cfg", "-i", "--info"} & {*flags}
    if sweep and is_info_only:
        raise FinetuneError(
            "--cfg and --info describe one run. Leave out -m, and give one value each."
        )
    if (sweep or "MULTIRUN" in str(composed.hydra.mode)) and not is_info_only:
        run_sweep(composed, flags, overrides)
    elif len(flags) > (2 if directory else 0):
        run_hydra(run_trial, flags, overrides)
    elif name == "train":
        config = to_config(composed)
        from finetune.api.job import run_job

        run_job(config, *get_run_path(composed))
    else:
        config = to_config(composed)
        from finetune.cli import commands

        getattr(commands, f"run_{name}")(config)


def _split_flags(args: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return Hydra's flags with their values, and the overrides."""
    flags: list[str] = []
    overrides = []
    for previous, arg in pairwise(["", *args]):
        is_info_value = previous in ("-i", "--info") and "=" not in arg
        if arg.startswith("-") or previous in _FLAGS_WITH_VALUE or is_info_value:
            flags += arg.split("=", 1) if arg.startswith("--") else [arg]
        else:
            overrides.append(arg)
    return flags, overrides
