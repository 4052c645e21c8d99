"""Tables and plots of what `robustness.py` measured, beside the figures of the talk."""

import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DELTAS = (0.0, -0.1, -0.2, -0.3)
SIZES = [step / 100 for step in range(7)]
TITLES = {"mnist": "MNIST", "fashion": "Fashion-MNIST"}


def talk_figures(data_name: str, perturbation: str) -> list[list[float]]:
    """One table of the talk (De Marinis et al., 25 April 2024): the reference, then DELTAS."""
    with Path(__file__).with_name("talk_tables.csv").open(newline="") as stream:
        rows = [
            row
            for row in csv.reader(stream)
            if row[0].startswith(data_name) and row[1] == perturbation
        ]
    return [[float(cell) for cell in row[3:]] for row in rows]


def spread(values) -> str:
    return "" if np.isnan(values).any() else f"{np.mean(values):.2f} ± {np.std(values):.2f}"


def table(title: str, names: list, rows: list[list]) -> str:
    lines = [names, ["---"] * len(names), *rows]
    return f"### {title}\n\n" + "".join(
        "| " + " | ".join(map(str, line)) + " |\n" for line in lines
    )


def talk_table(data_name: str, perturbation: str, results: dict, axes) -> str:
    names = ["reference", *(f"{perturbation} {delta}" for delta in DELTAS)]
    labels, rows = ["reference", *(f"δ = {delta:g}" for delta in DELTAS)], []
    for index, talk in enumerate(talk_figures(data_name, perturbation)):
        ours = np.array([run["fgsm"] for run in results[names[index]]])
        rows.append(
            [
                labels[index],
                *(
                    f"{spread(column)} ({value:g})"
                    for column, value in zip(ours.T, talk, strict=True)
                ),
            ]
        )
        axes.errorbar(
            SIZES, ours.mean(axis=0), ours.std(axis=0), color=f"C{index}", label=labels[index]
        )
        axes.plot(SIZES, talk, ":", color=f"C{index}")
    title = f"{TITLES[data_name]}, {perturbation} perturbation"
    axes.set(title=title, xlabel="FGSM size", ylabel="accuracy (%)", ylim=(0, 100))
    return table(title, ["FGSM size", *SIZES], rows)


def controls_table(data_name: str, results: dict) -> str:
    rows = [
        [
            "default" if name == "full 0.0" else name,
            *(spread([run["fgsm"][index] for run in runs]) for index in (0, -1)),
            *(spread([run[key] for run in runs]) for key in ("pgd", "proved")),
            sum(run["flips"] for run in runs) if "flips" in runs[0] else "",
            f"{max(run['slow'] for run in runs):.2%}",
            f"{np.median([run['seconds'] for run in runs]):.0f}",
        ]
        for name, runs in results.items()
        if "pgd" in runs[0]
    ]
    names = [
        "model",
        "clean",
        "FGSM 0.06",
        "PGD 0.06",
        "proved at ℓ₂ 1.0",
        "flips inside radius",
        "slow path",
        "seconds",
    ]
    return table(f"{TITLES[data_name]}, recipes and controls", names, rows)


def write_report(results: dict, folder: Path) -> None:
    figure = Figure((9, 3.3 * len(results)), layout="constrained")
    sections = [controls_table(name, runs) for name, runs in results.items()]
    for (name, runs), pair in zip(
        results.items(), figure.subplots(len(results), 2, squeeze=False), strict=True
    ):
        sections += [
            talk_table(name, kind, runs, axes)
            for kind, axes in zip(("full", "diagonal"), pair, strict=True)
        ]
    figure.axes[0].legend(
        title="solid: jaxcontract, dotted: the talk", fontsize="small", title_fontsize="small"
    )
    figure.savefig(folder / "tables.png", dpi=100)
    (folder / "tables.md").write_text("\n".join(sections), encoding="utf-8")
