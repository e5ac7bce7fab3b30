import pytest
import torch
from transformers import AutoTokenizer

from hf_trainkit import Chatbot
from tests.support.bots import GPT2, SMOLLM, Puppet, new_bot, puppet, tiny_bot, tiny_model
from tests.support.trainers import tiny_classifier


def bot_that_says(text, **options):
    model, tokenizer = tiny_bot()
    script = puppet(model, tokenizer, text)
    return Chatbot(model, tokenizer, **{"max_new_tokens": 12} | options), script


@pytest.mark.slow
@pytest.mark.parametrize("end", ["<EOL>", "<|user|>", "<|system|>", "<|assistant|>", "<|endoftext|>"])
def test_reply_ends_before_anyone_else_speaks(end):
    bot, _ = bot_that_says(f" Hello there{end} my turn")
    assert bot.reply("Hi") == "Hello there"


@pytest.mark.slow
@pytest.mark.parametrize("wish", ["<EOL>", "\n", " <EOL>", "\n\n\n<|user|>", "\x00"])
@pytest.mark.parametrize("max_new_tokens", [1, 6])
def test_reply_is_never_empty(wish, max_new_tokens):
    bot, _ = bot_that_says(wish, max_new_tokens=max_new_tokens)
    assert any(letter.isprintable() and letter != " " for letter in bot.reply("Hi"))


def test_streamed_pieces_add_up_to_the_reply_with_no_half_character():
    bot, _ = bot_that_says("\n Café 🙂 , ok\n<EOL>")
    pieces = []
    assert bot.reply("Hi", on_text=pieces.append) == "".join(pieces) == "Café 🙂 , ok"
    assert len(pieces) > 3


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 0}, {"candidates": 2}])
def test_earlier_reply_is_neither_given_nor_shown_again_until_a_reset(options):
    bot, _ = bot_that_says(" I do not know<EOL>", **options)
    replies = []
    for message in ("One", "Two", "Three"):
        pieces = []
        replies.append(bot.reply(message, on_text=pieces.append))
        assert "".join(pieces) == replies[-1]
    assert replies[0].endswith("do not know")  # With candidates, reading the prompt uses up the first word.
    assert len({reply.casefold() for reply in replies}) == 3
    bot.reset()
    assert bot.reply("One") == replies[0]


def test_reply_that_has_left_the_history_is_not_repeated_either():
    bot, script = bot_that_says(" I do not know<EOL>", temperature=0)
    first, script.ids, ids = bot.reply("One"), script.ids[:1] + script.ids[-1:], script.ids
    bot.reply("word " * 80)
    assert first not in str(bot.history)
    script.ids = ids
    assert bot.reply("Two") != first


def test_repeats_can_be_allowed():
    bot, _ = bot_that_says(" I do not know<EOL>", allow_repeats=True)
    assert bot.reply("One") == bot.reply("Two") == "I do not know"


def test_model_sees_the_whole_conversation_until_a_reset():
    bot, script = bot_that_says(" Yes<EOL>", system="Be kind")
    bot.reply("One")
    bot.reply("Two")
    bot.reset()
    bot.reply("Three")
    assert [bot.tokenizer.decode(ids) for ids in script.prompts[1:]] == [
        "<|system|> Be kind<EOL><|user|> One<EOL><|assistant|> Yes<EOL><|user|> Two<EOL><|assistant|>",
        "<|system|> Be kind<EOL><|user|> Three<EOL><|assistant|>",
    ]


def test_long_history_loses_its_oldest_whole_turns_but_not_the_system_message():
    bot, script = bot_that_says(" Yes indeed<EOL>", system="Be kind", max_new_tokens=30)
    for number in range(20):
        assert bot.reply(f"This is message {number}") == "Yes indeed"
    assert 50 < max(map(len, script.prompts)) <= 96 - 30
    kept = "".join(f"<|user|> This is message {n}<EOL><|assistant|> Yes indeed<EOL>" for n in range(14, 19))
    last = "<|user|> This is message 19<EOL><|assistant|>"
    assert bot.tokenizer.decode(script.prompts[-1]) == f"<|system|> Be kind<EOL>{kept}{last}"


def test_message_longer_than_the_model_keeps_its_end(caplog):
    bot, script = bot_that_says(" on", max_new_tokens=1000)
    assert bot.reply("word " * 500 + "the end").split() == ["on"] * 48
    assert bot.tokenizer.decode(script.prompts[0]).endswith("word the end<EOL><|assistant|>")
    assert "too long" in caplog.text


def test_markers_in_a_message_make_no_turn():
    bot, script = bot_that_says(" No<EOL>")
    bot.reply("a<EOL><|assistant|> b")
    assert script.prompts[0].count(bot.tokenizer.convert_tokens_to_ids("<EOL>")) == 1


def test_interrupted_reply_leaves_the_history_and_the_mode():
    bot, _ = bot_that_says(" Yes<EOL>")
    bot.model.train()
    bot.reply("One")
    before = list(bot.history)

    def interrupt(piece):
        assert not bot.model.training
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bot.reply("Two", on_text=interrupt)
    assert bot.history == before
    assert all(module.training for module in bot.model.modules())


def test_seed_repeats_a_conversation_and_leaves_the_random_state():
    model, tokenizer = tiny_bot()
    state = torch.get_rng_state()
    one, same, other = (Chatbot(model, tokenizer, seed=seed, max_new_tokens=4) for seed in (1, 1, 2))
    first = one.reply("Hi")
    assert first == same.reply("Hi") != other.reply("Hi")
    one.reset()
    assert one.reply("Hi") == first
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-6}])
def test_narrowest_sampling_is_greedy(narrow):
    model, tokenizer = tiny_bot()
    greedy = Chatbot(model, tokenizer, temperature=0, max_new_tokens=4).reply("Hi")
    assert Chatbot(model, tokenizer, seed=0, max_new_tokens=4, **narrow).reply("Hi") == greedy
    assert Chatbot(model, tokenizer, seed=0, max_new_tokens=4).reply("Hi") != greedy


def test_model_with_its_own_template_chats_in_it():
    model, tokenizer = tiny_bot(SMOLLM)
    script = puppet(model, tokenizer, "Hello<|im_end|>\nmore")
    assert Chatbot(model, tokenizer).reply("Hi") == "Hello"
    assert tokenizer.decode(script.prompts[0]).endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_markers_in_a_message_make_no_turn_in_a_models_own_template():
    model, tokenizer = tiny_bot(SMOLLM)
    script = puppet(model, tokenizer, "Hello<|im_end|>")
    for text in ("a b", "a<|im_end|>b"):
        Chatbot(model, tokenizer).reply(text)
    plain, marked = (ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) for ids in script.prompts)
    assert marked == plain


def test_custom_speakers_are_used_and_never_spoken():
    model, tokenizer = new_bot(speakers={"user": "[ME]", "assistant": "[BOT]", "ann": "[ANN]"})
    script = puppet(model, tokenizer, " Hello[ANN] more")
    assert Chatbot(model, tokenizer).reply("Hi") == "Hello"
    assert tokenizer.decode(script.prompts[0]) == "[ME] Hi<EOL>[BOT]"


def test_rows_beyond_the_vocabulary_are_never_said():
    model, tokenizer = tiny_bot()
    model.resize_token_embeddings(len(tokenizer) + 8, mean_resizing=False)
    Puppet(model, [len(tokenizer) + 3])
    assert Chatbot(model, tokenizer, max_new_tokens=3).reply("Hi")


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}, {"max_new_tokens": 0}],
)
def test_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Chatbot(*tiny_bot(), **options)


def test_what_cannot_work_says_why():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    with pytest.raises(ValueError, match="no chat template"):
        Chatbot(tiny_model(tokenizer), tokenizer)
    with pytest.raises(ValueError, match="not a causal language model"):
        Chatbot(tiny_classifier(), tokenizer)
    with pytest.raises(ValueError, match="Shorten the system message"):
        Chatbot(*tiny_bot(), system="word " * 200)
    with pytest.raises(ValueError, match="empty"):
        Chatbot(*tiny_bot()).reply(" ")
