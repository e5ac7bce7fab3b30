"""Made-up log histories, written as Trainer writes them."""

import json
import math
import random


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


def with_settings(**settings):
    """The state that the callbacks add, as arguments of `write_run`."""
    texts = {name: str(value) for name, value in settings.items()}
    return {"stateful_callbacks": {"hf_trainkit": {"version": 1, "settings": texts}}}


def long_run(folder, count=100_000):
    """A loss that begins at 65, settles at 2, spikes to 5 at 60% of the run and rises by 7% at its end."""
    noise = random.Random(0).gauss
    losses = [
        2 + 63 * math.exp(-step / (0.004 * count)) + 0.14 * max(5 * step / count - 4, 0) + noise(0, 0.03)
        for step in range(count)
    ]
    losses[0], losses[int(0.6 * count) - 1] = 65.0, 5.0
    norms = [math.exp(noise(0, 0.3)) for _ in losses]
    rates = [1e-4 * (1 + math.cos(math.pi * step / count)) for step in range(count)]
    scores = eval_logs(count // 20, loss=[2.1 + 0.14 * max(part / 4 - 4, 0) for part in range(1, 21)])
    return write_run(folder, training_logs(losses, 1, grad_norm=norms, learning_rate=rates), scores)
