"""Each finding's code as a plain sentence."""

from hf_trainkit._health.finding import Finding

HEADLINES = {
    "bad-class-label": "A label is beyond the model's classes",
    "best-metric-reversed": "Trainer keeps the worst checkpoint as the best",
    "completions-cut": "Most completions are cut off at the length limit",
    "constant-predictions": "The model gives different inputs the same output",
    "eval-in-train": "Eval rows are also in the training set",
    "eval-memory": "The logits of an evaluation cannot fit in memory",
    "eval-mismatch": "Training goes well, but eval is no better than chance",
    "eval-oscillation": "The eval results swing far more than they did",
    "frozen-head": "The model's new head is not trained",
    "getting-worse": "The model is getting worse",
    "label-leak": "The model can see the answers that it is to predict",
    "labels-shifted": "The labels are shifted twice",
    "loss-scaled": "The training loss is a multiple of the true one",
    "loss-spike": "The loss jumped far outside its usual spread",
    "missing-attention-mask": "The model reads padding as text",
    "no-end-token": "The model is never taught to stop",
    "no-eval-loss": "Evaluations give no loss",
    "no-reward-signal": "The rewards give the model nothing to learn from",
    "non-finite": "The loss or a weight became NaN or infinite",
    "not-learning": "The model is not learning",
    "overfitting": "The model is overfitting its training set",
    "padding-supervised": "The model is trained to predict padding",
    "softmax-twice": "The loss is given probabilities where it expects logits",
    "sorted-data": "The training rows come one class after another",
    "special-tokens-doubled": "Rows have the same special token twice",
    "stall": "The run made no progress for a long time",
    "targets-lost": "Many rows have nothing to learn from",
    "tokenizer-mismatch": "The tokenizer is another model's",
    "too-long": "Rows are longer than the model was made for",
    "warmup-too-long": "Warm-up takes most of the run",
    "weights-not-updating": "Weights that should be trained do not change",
    "weights-reset": "Weights are reset between updates",
    "zero-learning-rate": "The learning rate is 0",
}


def headline(finding: Finding) -> str:
    """A later release may have recorded a code that this one lacks."""
    sentence = HEADLINES.get(finding.code, f"The check {finding.code} found a fault")
    return f"{sentence}, as seen at step {finding.step:,}."
