"""Results as Markdown tables and one chart."""

import statistics


def medians(cells):
    """The first round is the warm-up."""
    return {name: statistics.median(times[1:]) for name, times in cells.items()}


def race_table(races):
    names = list(dict.fromkeys(name for cells in races.values() for name in cells))
    lines = [["Seconds", *names, "DCP / dist_ckpt"], ["---"] * (len(names) + 2)]
    for row, cells in races.items():
        rows = {row: medians(cells)}
        if row.startswith(("Save", "Training")):
            rows[f"{row}, first"] = {name: times[0] for name, times in cells.items()}
        for label, seconds in rows.items():
            ratio = f"{seconds['DCP'] / seconds['dist_ckpt']:.1f}x" if {"DCP", "dist_ckpt"} <= seconds.keys() else ""
            lines.append([label, *(f"{seconds[name]:.2f}" if name in seconds else "" for name in names), ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(races, path):
    import matplotlib.pyplot as plt

    rows = {row: medians(cells) for row, cells in races.items() if "bare limit" in cells}
    colours = {"dist_ckpt": "#1b6ca8", "bare limit": "#d9d9d9"}
    figure, axes = plt.subplots(2, 3, figsize=(12, 5.5), layout="constrained")
    for axis, (row, seconds) in zip(axes.flat, rows.items(), strict=False):
        bars = axis.barh(
            list(seconds), list(seconds.values()), color=[colours.get(name, "#8c8c8c") for name in seconds]
        )
        axis.bar_label(bars, fmt="%.2f s", padding=3)
        axis.set(title=row, xticks=[], xlim=(0, 1.25 * max(seconds.values())))
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
