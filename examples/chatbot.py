"""Train a chatbot with a plain Trainer, then talk to it.

    python examples/chatbot.py chats.zip --assistant "Sam" --output_dir bot
    torchrun --nproc_per_node 2 examples/chatbot.py chats.zip --assistant "Sam" --output_dir bot

`hf-trainkit finetune` does the same, and adds LoRA, resuming and a summary.
"""

import argparse

import torch
from accelerate.utils import broadcast_object_list
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_trainkit import (
    Chatbot,
    CombinedTensorBoardCallback,
    DialogueCollator,
    SampleRepliesCallback,
    TrainingHealthCallback,
    encode_dialogues,
    plot_curves,
    read_chats,
    setup_dialogue,
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a chatbot with a plain Trainer.")
    parser.add_argument("data", help="a chat export, or JSON Lines of messages")
    parser.add_argument("--assistant", help="the person whom the bot learns to be")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output_dir", default="bot")
    parser.add_argument("--num_train_epochs", type=float, default=3)
    options = parser.parse_args()

    args = TrainingArguments(
        output_dir=options.output_dir,
        num_train_epochs=options.num_train_epochs,
        learning_rate=1e-4,
        per_device_train_batch_size=4,
        optim="adamw_torch_fused",
        logging_steps=0.05,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        report_to="none",
        ddp_find_unused_parameters=False,
        # Several CPU processes work together only with use_cpu.
        use_cpu=not (torch.cuda.is_available() or torch.backends.mps.is_available()),
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    setup_dialogue(model, tokenizer)  # Speaker tokens, <EOL>, a chat template and a stop.

    # One process prepares the data for all.
    data = None
    if args.process_index == 0:
        # Split before encoding, so that no dialogue has windows on both sides.
        dialogues = read_chats(options.data, assistant=options.assistant).train_test_split(0.1, seed=0)
        data = encode_dialogues(dialogues, tokenizer, max_length=min(tokenizer.model_max_length, 512))
    (data,) = broadcast_object_list([data])

    health = TrainingHealthCallback()
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        data_collator=DialogueCollator(tokenizer, model),
        callbacks=[CombinedTensorBoardCallback(), SampleRepliesCallback(), health],
    )
    trainer.train()
    if health.stopped_by:
        raise SystemExit(f"No bot was saved: {health.stopped_by.evidence}")

    if trainer.is_fsdp_enabled:  # Save one whole model, not its shards.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    model.config.use_cache = True  # Trainer turned it off, and replies are slow without it.
    trainer.save_model()

    if trainer.is_world_process_zero():
        trainer.save_state()
        plot_curves(options.output_dir).savefig(f"{options.output_dir}/curves.png")
        # Under DeepSpeed, loading a model here would wait for the other processes.
        if not trainer.is_deepspeed_enabled:
            bot = Chatbot.from_pretrained(options.output_dir, seed=0)
            for message in ("Hi! How are you?", "Any plans for tonight?"):
                print(f"you> {message}\nbot> {bot.reply(message)}")
        print(f"Go on with: hf-trainkit chat {options.output_dir}")


if __name__ == "__main__":
    main()
