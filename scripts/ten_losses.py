"""Train both heads with the paper's ten losses and three seeds, and correlate R² with OOD AUROC.

python scripts/ten_losses.py --data DIR --out RUNS

Rerun the same command to resume. It prints a table, and draws RUNS/r2-against-auroc.png.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks import RESNET
from benchmarks.episodic_head import SEEDS, STUDY_IMAGES_PER_DATASET, build_data_overrides
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import relood
from relood.files import find_preset, read_yaml, write_json

BASELINE_DETECTORS = ("prototype-cosine", "whitened")
MARKERS = "ooossDD^^^"  # one for each family of losses
type Runs = dict[str, np.ndarray]
"""For each loss, a row for each seed: R², then the AUROC of each detector."""


def build_sweep_configs(data_directory: Path) -> dict[str, dict[str, Any]]:
    pairs = {"data.root": str(data_directory / "tiny-imagenet/train"), "trainer.max_steps": 1000, "data.val_images": 16}
    episodes = build_data_overrides(data_directory) | {
        "model.encoder": RESNET,
        "data.episodes": 600,
        "trainer.max_steps": 500,
    }
    episodes["data.max_images"] = STUDY_IMAGES_PER_DATASET
    return {
        "pair": {"base": "small", "set": pairs, "detectors": ["resend", "resend:softmax=false"]},
        "episodic": {"base": "relood", "set": episodes, "detectors": ["auto"]},
    }


def run_sweep(config: dict[str, Any], data_directory: Path, output_directory: Path) -> Runs:
    common = {
        "seeds": SEEDS,
        "benchmark": str(data_directory / "suite.yaml"),
        "r2_data": str(data_directory / "tiny-imagenet/val"),
    }
    file = output_directory.with_suffix(".yaml")
    write_json(file, read_yaml(find_preset("losses", "sweeps")) | common | config)
    rows = defaultdict(list)
    for result in relood.sweep(file, output_directory):
        if result.figures is None:
            raise SystemExit(f"{result.run_directory} {result.state}")
        rows[result.variant].append([result.figures.r2, *result.figures.aurocs.values()])
    return {loss: np.array(seeds) for loss, seeds in rows.items()}


def plot_runs(axes: Any, runs: Runs, column: int, title: str) -> None:
    for (loss, seeds), marker in zip(runs.items(), MARKERS, strict=True):
        r2, auroc = seeds.mean(0)[[0, column]]
        r2_error, auroc_error = seeds.std(0, ddof=1)[[0, column]]
        axes.errorbar(r2, auroc, auroc_error, r2_error, marker, label=loss, elinewidth=0.8)
    means = np.array([seeds.mean(0) for seeds in runs.values()])
    correlation = spearmanr(means[:, 0], means[:, column])
    axes.set(title=f"{title}\nrank correlation {correlation.statistic:+.2f}", xlabel="R² class separation")
    print(f"{title}: rank correlation {correlation.statistic:+.2f}, p = {correlation.pvalue:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("RELOOD_TEST_DATA", "../shared/data"))
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    data_directory = options.data.resolve()
    configs = build_sweep_configs(data_directory)
    results = {head: run_sweep(config, data_directory, options.out / head) for head, config in configs.items()}
    for loss in results["pair"]:
        seeds = np.hstack([runs[loss] for runs in results.values()])
        print(f"| {loss} |", *(f"{values.mean():.3f} ± {values.std(ddof=1):.3f} |" for values in seeds.T))
    for mean in relood.evaluate(RESNET, data_directory / "suite.yaml", BASELINE_DETECTORS).means:
        print(f"the pretrained encoder, {mean.detector}: {mean.auroc:.3f}")

    panels = [(head, *detector) for head, config in configs.items() for detector in enumerate(config["detectors"], 1)]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (head, column, detector) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        plot_runs(axes, results[head], column, f"{head} head, {detector}")
    figure.axes[0].set_ylabel("mean AUROC")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(options.out / "r2-against-auroc.png", dpi=110)


if __name__ == "__main__":
    main()
