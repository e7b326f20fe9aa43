"""Prediction time: one image from a cold start, 2,000 images beside timm, and its exports.

prediction.py RUN_DIR TEST_DIRECTORY PEER_PYTHON [all]

Without `all`, exports are not measured. Each time is that of a whole process.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from measure import (
    FINETUNE,
    Measurement,
    create_scratch_directory,
    generate_images,
    has_bfloat16,
    measure_process,
    print_table,
)

import finetune

EXPORTS = {
    "float32.onnx": ("onnx", "float32"),
    "int8.onnx": ("onnx", "int8"),
    "served": ("savedmodel", "float32"),
    "float32.tflite": ("litert", "float32"),
    "float16.tflite": ("litert", "float16"),
    "int8.tflite": ("litert", "int8"),
}


def measure_best_of_three(*command: object) -> float:
    return min(measure_process(*command).seconds for _ in range(3))


def parse_labels(result: Measurement) -> np.ndarray:
    return np.array([row[1] for row in csv.reader(result.output.splitlines())][1:])


def main() -> None:
    run, test, all_formats = finetune.load(sys.argv[1]), Path(sys.argv[2]), sys.argv[4:] == ["all"]
    one_image, backbones = f"images={next(test.glob('*/*.jpg'))}", run.metadata.backbones
    predict, export = ([*FINETUNE, name, f"run={run.path}"] for name in ("predict", "export"))
    with create_scratch_directory() as directory:
        tensorflow = measure_best_of_three(sys.executable, "-c", "import tensorflow")
        first, cold = (
            measure_process(*predict, one_image).seconds,
            measure_best_of_three(*predict, one_image),
        )
        print(
            f"One image: {first:.1f} s the first time, then {cold:.2f} s, which is "
            f"{cold / tensorflow:.2f} of importing TensorFlow ({tensorflow:.2f} s).",
            flush=True,
        )
        large_set = generate_images(test, 2000, Path(directory, "images"))
        timm = measure_process(
            *(sys.argv[3], Path(__file__).with_name("timm_peer.py")),
            ",".join(backbone.weights.source for backbone in backbones),
            ",".join(str(backbone.size) for backbone in backbones),
            "bfloat16" if has_bfloat16() else "float32",
            large_set,
        )

        def format_speedup(result: Measurement) -> str:
            return f"{result.seconds:.1f} s ({timm.seconds / result.seconds:.1f}x)"

        predicted = measure_process(*predict, f"images={large_set}")
        rows = [["timm", "", "", f"{timm.seconds:.1f} s", ""]]
        rows.append(["predict", "", f"{cold:.2f} s", format_speedup(predicted), ""])
        evaluated = measure_process(
            *FINETUNE, "evaluate", f"run={run.path}", f"data.path={large_set}"
        )
        rows.append(["evaluate", "", "", format_speedup(evaluated), ""])
        for name, (format, precision) in EXPORTS.items() if all_formats else ():
            path = Path(directory, name)
            conversion = measure_process(
                *export, f"format={format}", f"precision={precision}", f"output={path}"
            )
            cold = measure_process(*predict, f"export={path}", one_image).seconds
            exported = measure_process(*predict, f"export={path}", f"images={large_set}")
            agreement = np.mean(parse_labels(exported) == parse_labels(predicted))
            cost = f"{conversion.seconds:.0f} s, {conversion.peak_mb:.0f} MB"
            rows.append([name, cost, f"{cold:.2f} s", format_speedup(exported), f"{agreement:.3f}"])
    print_table(("model", "exporting", "one image", "2,000 images", "agreement"), rows)


if __name__ == "__main__":
    main()
