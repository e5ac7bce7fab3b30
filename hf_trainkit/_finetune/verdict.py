"""Scores in words, for the terminal and for the model card. Nothing here quotes a chat."""

from collections import Counter

from hf_trainkit._chats.redact import describe
from hf_trainkit._finetune.leaks import Leaks
from hf_trainkit._finetune.outcome import SavedBot, is_better, is_worse
from hf_trainkit._finetune.score import ReplyScores
from hf_trainkit._text import counted


def verdict(bot: SavedBot) -> str:
    before, after = bot.perplexity_before, bot.perplexity_after
    if is_worse(before, after):
        return (
            "This bot is worse than the model that it started from. "
            "Train it again with a lower --learning_rate or fewer epochs, or on more chats."
        )
    if not is_better(before, after):
        opening = "Training changed next to nothing. Train for longer, or with a higher --learning_rate."
    elif bot.scored_on == "validation":
        opening = "The bot predicts unseen replies better than the model that it started from."
    else:
        opening = "The bot has learned from its chats, but none was held out to show how it does on others."
    return " ".join([opening, *(faults(bot.scores) if bot.scores else ())])


def faults(scores: ReplyScores) -> list[str]:
    found = []
    if scores.stopped is not None and scores.stopped < 0.8:
        found.append("Many of its replies do not stop, which more training usually mends.")
    if scores.repeated is not None and scores.repeated > 0.25:
        found.append("It often repeats itself, which a higher temperature or a larger model lessens.")
    if scores.copied is not None and scores.copied > 0.25:
        found.append("It often recites its training chats, which fewer epochs or more chats lessen.")
    return found


def measures(scores: ReplyScores) -> list[tuple[str, str]]:
    """Return the name and the value of each score that was measured."""
    rows = []
    if scores.hits_at_1 is not None:
        name = f"Picks the true reply out of {scores.candidates} (hits_at_1)"
        rows.append((name, f"{scores.hits_at_1:.2f}, where chance is {1 / scores.candidates:.2f}"))
    for name, share in (
        ("Replies that stop", scores.stopped),
        ("Replies that repeat themselves", scores.repeated),
        ("Replies copied from the training chats", scores.copied),
    ):
        if share is not None:
            rows.append((name, f"{share:.0%} ({round(share * scores.samples):,} of {scores.samples:,})"))
    return rows


def about_leaks(leaks: Leaks) -> str:
    if not leaks.found:
        return "No phone number, e-mail address, link or key was found in the training chats."
    strings = counted(leaks.tested, "private string")
    strings += f" tested, of {leaks.found:,}" if leaks.tested < leaks.found else ""
    opening = f"From the words before them, the bot completes {sum(leaks.completed.values()):,} of {strings}"
    if not leaks.completed:
        return f"{opening} in its training chats. It may still give one away when asked in another way."
    kinds = describe(Counter(leaks.completed).elements())
    return f"{opening} in its training chats: {kinds}. Keep it to yourself, or train it again with --redact."
