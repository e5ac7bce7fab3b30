import gc
import weakref

from transformers import TrainerCallback, default_data_collator

from hf_trainkit._trainer.calling import calling_trainer
from tests.support.trainers import classification_rows, classifier_trainer


class Looker(TrainerCallback):
    def __init__(self):
        self.found = {}

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *args, **kwargs: self.found.setdefault(name, set()).add(id(calling_trainer(self)))
        return super().__getattribute__(name)


def test_every_event_reaches_the_trainer(tmp_path):
    looker = Looker()
    trainer = classifier_trainer(
        tmp_path, [looker], max_steps=4, save_strategy="steps", save_steps=4, gradient_accumulation_steps=2
    )
    trainer.train()
    trainer.predict(classification_rows(4))
    events = "init_end train_begin step_begin substep_end log prediction_step evaluate save predict train_end"
    assert {f"on_{event}" for event in events.split()} <= set(looker.found)
    assert set.union(*looker.found.values()) == {id(trainer)}


def test_outside_any_trainer_there_is_none(tmp_path):
    looker = Looker()
    classifier_trainer(tmp_path, [looker])
    assert calling_trainer(looker) is None


def test_a_nearer_trainer_that_lacks_the_callback_is_passed_over(tmp_path):
    found = []

    class Inner(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            found.extend([calling_trainer(self), calling_trainer(starter), calling_trainer(object())])

    class Starter(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            inner.evaluate()

    starter = Starter()
    inner = classifier_trainer(tmp_path, [Inner()])
    outer = classifier_trainer(tmp_path, [starter], max_steps=1, eval_strategy="no")
    outer.train()
    assert found == [inner, outer, None]


def test_a_collator_reaches_its_trainer(tmp_path):
    found = set()

    def collate(rows):
        found.add(calling_trainer(collate))
        return default_data_collator(rows)

    trainer = classifier_trainer(tmp_path, trainer={"data_collator": collate})
    trainer.evaluate()
    assert found == {trainer}


def test_looking_keeps_no_trainer_alive(tmp_path):
    looker = Looker()
    trainer = classifier_trainer(tmp_path, [looker], max_steps=1)
    trainer.train()
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
