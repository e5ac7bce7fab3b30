"""Fine-tune on a mixture with TRL: a curve for each source, and a checkpoint chosen by its answers.

    pip install trl
    python examples/sft_mixture.py [MODEL]
    hf-trainkit rows out/mixture

The rows are made up here, so that it needs no dataset. Any prompt and completion columns will do.
"""

import random
import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from hf_trainkit import GenerationMetricsCallback, RowLossCallback, recommended_callbacks

WORDS = ["apple", "bridge", "cloud", "door", "engine", "forest", "garden", "horse", "island", "lamp", "moon"]


def made_up_row(rng: random.Random) -> dict[str, str]:
    one, other, words = rng.randrange(10, 99), rng.randrange(10, 99), rng.sample(WORDS, 3)
    source, prompt, completion = rng.choice(
        [
            ("sums", f"Add {one} and {other}", one + other),
            ("reversing", f"Reverse {' '.join(words)}", " ".join(reversed(words))),
            ("initials", f"Initials of {' '.join(words)}", " ".join(word[0].upper() for word in words)),
        ]
    )
    return {"source": source, "prompt": f"{prompt}:", "completion": f" {completion}"}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    rng = random.Random(0)
    rows = {row["prompt"]: row for row in (made_up_row(rng) for _ in range(300))}  # no prompt twice
    mixture = Dataset.from_list(list(rows.values())).train_test_split(48, seed=0)
    trainer = SFTTrainer(
        model,
        SFTConfig(
            "out/mixture",
            num_train_epochs=1,
            learning_rate=1e-4,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=10,
            save_steps=10,
            save_total_limit=1,
            save_only_model=True,
            metric_for_best_model="exact_match",
            load_best_model_at_end=True,
            use_cpu=not torch.accelerator.is_available(),
            bf16=torch.cuda.is_available(),
            report_to="none",
        ),
        train_dataset=mixture["train"],
        eval_dataset=mixture["test"],
        callbacks=[*recommended_callbacks(), RowLossCallback(group_by="source"), GenerationMetricsCallback()],
    )
    trainer.train()
    print(f"Kept {trainer.state.best_model_checkpoint}, with {trainer.state.best_metric:.0%} exact answers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
