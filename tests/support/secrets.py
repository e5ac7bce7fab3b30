"""A run whose arguments and config hold made-up secrets, in the places where people put them."""

from dataclasses import dataclass, field

from transformers import TrainingArguments

from tests.support.trainers import classifier_trainer, tiny_classifier

SECRET = "q7Zr2Lm9"


@dataclass
class OwnArguments(TrainingArguments):
    wandb_key: str = SECRET
    judge: str = f"sk-{SECRET * 3}"
    database: str = f"host=db user=me pwd={SECRET}"
    mirrors: tuple = (f"https://example.org/a?sig={SECRET}",)
    storage: dict = field(default_factory=lambda: {"account": SECRET, "retries": 3, f"hf_{SECRET * 4}": 1})


def trainer_with_secrets(folder, callbacks):
    signed = f"https://example.org/weights?X-Amz-Signature={SECRET}"
    model = tiny_classifier(api_key=SECRET, source=f"https://me:{SECRET}@example.org", storage_type=signed)
    model.config.name_or_path = signed
    return classifier_trainer(folder, callbacks, trainer={"model": model}, cls=OwnArguments, hub_token=SECRET)
