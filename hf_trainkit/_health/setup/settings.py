"""Mistakes in the Trainer's settings."""

from hf_trainkit._health.check import DoesNotApply, Problem, Skip
from hf_trainkit._health.setup.evidence import Setup, setup_check
from hf_trainkit._history.meaning import higher_is_better


@setup_check("warmup-too-long")
def warmup_too_long(setup: Setup) -> Problem | None:
    warmup, steps = setup.warmup_steps, setup.max_steps
    if warmup is None or not steps:
        raise Skip("the schedule is not Trainer's own")
    # Trainer rounds a share of the steps up, which in a trial of a few steps is most of them.
    if warmup <= max(steps / 2, 2):
        return None
    outcome = (
        f"ends at {steps / warmup:.0%} of learning_rate" if warmup > steps else "is mostly below its peak"
    )
    return Problem(
        f"Warm-up takes {warmup:,} steps and the run has {steps:,}, so the rate {outcome}.",
        f"Warm up for a tenth of the run or less: warmup_steps={steps // 10}.",
    )


@setup_check("best-metric-reversed")
def best_metric_reversed(setup: Setup) -> Problem | None:
    if setup.best_metric is None:
        raise DoesNotApply("the run selects no best checkpoint")
    name, keeps_highest = setup.best_metric
    if (is_higher := higher_is_better(name)) is None:
        raise Skip("the metric's name does not say which way is better")
    if is_higher == keeps_highest:
        return None
    return Problem(
        f"A {'higher' if is_higher else 'lower'} {name} is better, but greater_is_better is {keeps_highest}, "
        "so Trainer keeps the worst checkpoint as the best.",
        f"Set greater_is_better={is_higher}.",
    )


@setup_check("setting-ignored")
def setting_ignored(setup: Setup) -> Problem | None:
    problems, limit = list(setup.ignored_settings), setup.generation_limit
    longer = sum(len(row.supervised()) > limit for row in setup.rows) if limit else 0
    if longer >= max(len(setup.rows) / 4, 4):
        evidence = (
            f"Evaluations generate at most {limit:,} tokens, but {longer:,} of {len(setup.rows):,} targets "
            "are longer, which caps the scores."
        )
        problems.append(Problem(evidence, "Raise generation_max_length."))
    if not problems:
        return None
    fixes = dict.fromkeys(problem.fix for problem in problems)
    return Problem(" ".join(problem.evidence for problem in problems), " ".join(fixes))


@setup_check("loss-scaled")
def loss_scaled(setup: Setup) -> Problem | None:
    if not setup.knows_loss_scale:
        raise Skip("the form of the loss is not known")
    return setup.scaled_loss


@setup_check("no-eval-loss")
def no_eval_loss(setup: Setup) -> Problem | None:
    if not setup.has_eval_set:
        raise DoesNotApply("there is no eval set")
    return setup.no_eval_loss


@setup_check("eval-memory")
def eval_memory(setup: Setup) -> Problem | None:
    if not setup.has_eval_set:
        raise DoesNotApply("there is no eval set")
    if (logits := setup.eval_logits) is None:
        return None
    size = logits.rows * logits.positions * logits.vocabulary * 4
    if size * logits.copies <= logits.memory:
        return None
    twice = ", and twice that while Trainer joins the batches" * (logits.copies > 1)
    return Problem(
        f"compute_metrics is handed every logit: {logits.rows:,} eval rows of {logits.positions:,} positions "
        f"and {logits.vocabulary:,} tokens take {size / 2**30:,.1f} GiB{twice}. {logits.place} has "
        f"{logits.memory / 2**30:,.1f} GiB.",
        "Pass Trainer a preprocess_logits_for_metrics that keeps only what you need, such as "
        "logits.argmax(-1), or set batch_eval_metrics=True.",
    )
