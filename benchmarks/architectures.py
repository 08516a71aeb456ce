"""Validation loss against steps and against time for each encoder, and for one to three blocks.

python -m benchmarks.architectures CONFIG... --steps 1000 --plot docs/architectures.png

All runs are bidirectional with mean pooling, MLM and Quick Thought, as published, because BERT has no causal form.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import autorisk

VARIANTS = {
    "conv": ["model.encoder=conv", "model.blocks=3"],
    "attention": ["model.encoder=attention", "model.blocks=3"],
    "BERT": ["model.encoder=bert", "model.blocks=3", "model.dropout=0"],
    "conv + attention, 1 block": ["model.blocks=1"],
    "conv + attention, 2 blocks": ["model.blocks=2"],
    "conv + attention": ["model.blocks=3"],
}
SHARED_OVERRIDES = ["model.pooling=mean", "model.sketch=false", "train.compile=false"]


def train_variants(config_path: Path, overrides: list[str]) -> pd.DataFrame:
    """Return the validation points of every variant. Seconds count from the first step."""
    curves = []
    with tempfile.TemporaryDirectory() as directory:
        for index, (variant, settings) in enumerate(VARIANTS.items()):
            run = autorisk.train(config_path, Path(directory, str(index)), [*SHARED_OVERRIDES, *settings, *overrides])
            curve = pd.DataFrame(run.summary["curve"]).dropna(subset="validation_loss")
            seconds = curve.seconds - curve.seconds.iloc[0]
            curves.append(curve.assign(data=config_path.parent.name, variant=variant, seconds=seconds))
    return pd.concat(curves)


def plot_curves(curves: pd.DataFrame, path: Path) -> None:
    """Write one row of two plots for each data set. Step 0 is left out, as it would flatten the rest."""
    figure = Figure(figsize=(10, 3.6 * curves.data.nunique()), layout="constrained")
    rows = figure.subplots(curves.data.nunique(), 2, sharey="row", squeeze=False)
    for row, (name, data) in zip(rows, curves[curves.step > 0].groupby("data", sort=False), strict=True):
        for axes, column in zip(row, ("step", "seconds"), strict=True):
            for variant, curve in data.groupby("variant", sort=False):
                axes.plot(curve[column], curve.validation_loss, marker=".", label=variant)
            axes.set(title=name, xlabel=column, ylabel="validation loss")
    rows[0, 0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, required=True)
    parser.add_argument("--overrides", nargs="*", default=[])
    arguments = parser.parse_args()
    overrides = [f"train.max_steps={arguments.steps}", *arguments.overrides]
    curves = pd.concat(train_variants(path.absolute(), overrides) for path in arguments.configs)
    plot_curves(curves, arguments.plot)
    columns = ["validation_loss", "validation_mlm_loss", "validation_quick_thought_loss", "seconds"]
    print(curves.groupby(["data", "variant"], sort=False)[columns].last().round(3).to_string())


if __name__ == "__main__":
    main()
