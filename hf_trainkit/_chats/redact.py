# ruff: noqa: RUF001
"""Masking e-mail addresses, links and phone numbers by their look."""

import re

_EMAIL = re.compile(r"(?<![\w.+%-])(?:mailto:)?[\w.+%-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_COMMON_DOMAINS = "com|org|net|edu|gov|info|io|co\\.uk|org\\.uk"
_LINK = re.compile(
    rf"""(?: (?i: (?:https?|ftp):// | (?<![a-z0-9])www\. ) [^\s<>"]+
           | (?<![a-zA-Z0-9.-]) (?:[a-zA-Z0-9-]{{1,63}}\.){{1,5}}
             (?: [a-z]{{2,6}}/[^\s<>"]+ | (?:{_COMMON_DOMAINS})\b/? ) )""",
    re.VERBOSE,
)
_GAP = r"[ \u00a0\u202f.\u2010-\u2013/-]"
_PHONE = re.compile(
    rf"(?<![0-9A-Za-z_$€£#])(?<!\d[.,:])(?:\(?\+)?\(?\d(?:\)?{_GAP}?(?:\((?=\d{{1,5}}\)))?\d){{6,}}"
    r"(?![0-9A-Za-z_%€]|[:,]\d)"
)
_NOT_A_PHONE = re.compile(
    r"""  \d{4}[./-]\d\d?[./-]\d\d?(?:\ \d\d?(?:\.\d\d)?)?       # 2024-01-31
        | \d\d?[./-]\d\d?[./-](?:19|20)\d\d(?:\ \d\d?(?:\.\d\d)?)?
        | (?:(?:1[5-9]|20)\d\d\D)+(?:1[5-9]|20)\d\d              # 1750-1820
        | \d\d?\.\d\d\D\d\d?\.\d\d                               # 10.30-11.45
        | [1-9]\d?(?:[.\s]\d{3}){2} | [1-9]\d{0,2}(?:[.\s]?000){2,}  # 1.500.000
        | \d+\.\d+ | (?:\d\s)+\d\d?                              # 3.1415926, and counting
    """,
    re.VERBOSE,
)
_MOST_DIGITS = 15


def redact(text: str) -> str:
    if "@" in text:
        text = _EMAIL.sub("[email]", text)
    return _PHONE.sub(_mask_phone, _LINK.sub(_mask_link, text))


def _mask_link(match: re.Match[str]) -> str:
    link = match[0].rstrip(".,;:!?'’”*_" + ("" if "(" in match[0] else ")]"))
    return "[link]" + match[0][len(link) :]


def _mask_phone(match: re.Match[str]) -> str:
    number = match[0]
    opening = "(" if number.startswith("(") and ")" not in number else ""
    # Past 15 digits it is one long number, unless gaps show several phone numbers in a row.
    if _NOT_A_PHONE.fullmatch(number[len(opening) :]) or (number.isdigit() and len(number) > _MOST_DIGITS):
        return number
    return f"{opening}[phone]"
