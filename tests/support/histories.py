"""Made-up log histories, written as Trainer writes them."""

import json


def training_logs(losses, every=10, **more):
    """Each of `more` is a list with a value per log."""
    extras = {"grad_norm": [1.0] * len(losses), "learning_rate": [1e-4] * len(losses)} | more
    return [
        {"step": (index + 1) * every, "loss": loss}
        | {key: values[index] for key, values in extras.items() if values}
        for index, loss in enumerate(losses)
    ]


def eval_logs(every=50, prefix="eval", rows=1000, **metrics):
    timing = {f"{prefix}_runtime": 1.0, f"{prefix}_samples_per_second": float(rows)}
    return [
        {"step": (index + 1) * every, **timing}
        | {f"{prefix}_{name}": value for name, value in zip(metrics, values, strict=True)}
        for index, values in enumerate(zip(*metrics.values(), strict=True))
    ]


def closing_summary(step):
    return [{"step": step, "train_runtime": 1.0, "total_flos": 0, "train_loss": 0.5}]


def falling(count=50):
    return [0.2 + 0.95**index for index in range(count)]


def write_run(folder, *logs, **state):
    history = sorted((entry for part in logs for entry in part), key=lambda entry: entry["step"])
    state = {"log_history": history, "global_step": history[-1]["step"] if history else 0} | state
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
    return folder
