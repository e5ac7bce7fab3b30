# ruff: noqa: RUF001
"""From bytes to text, however the file was saved."""

import codecs
import re
from collections import Counter

from hf_trainkit._chats.errors import ChatFormatError
from hf_trainkit._chats.options import option

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE_BYTES = 2**18
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x19]")

# charset-normalizer often takes one Latin code page for another, as they share most letters.
# What tells them apart is whether the accented letters all belong to one language.
_ALPHABETS = {
    "cp1252": (
        *("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñªº", "áàâãçéêíóôõúüªº", "àèéìíòóù", "àçéèíïòóúü"),
        *("åäöé", "æøåé", "áéíóúýðþæö", "äöõüšž", "áéèëíïóöúü"),
    ),
    "cp1250": ("ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "čćđšž", "ăâîşţ"),
    "cp1254": ("çğıİöşüâîû",),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
}
_SHARED_PUNCTUATION = set("\xa0‘’‚“”„…–—•€£°«»©®™§·´×")
# It also needs more text than a short chat has, where a script's commonest letters are enough.
_COMMON_LETTERS = {
    "cp1251": "оеаинтсрвлкміп",
    "cp1253": "αοτεινσρκπμάέί",
    "cp1255": "יוהאלמרבתשנע",
    "cp1256": "اليمونهربتعك",
}
_OTHER_SCRIPTS = [*_COMMON_LETTERS, "cp874", "cp932", "gb18030", "cp949", "cp950"]


class NotTextError(ChatFormatError):
    pass


def decode(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    """Return the text, and the code page if it had to be guessed."""
    declared = next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if codec := declared or _unmarked_utf16(data):
        return _strictly(data, name, codec), None
    if encoding is None or not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        head = data[:4096]
        if len(_BINARY.findall(head)) > max(3, len(head) // 50) or head.startswith(b"%PDF-"):
            raise NotTextError(
                f"{name} is not a text file. Give a chat export as JSON, text or zip; "
                "save a spreadsheet as CSV, and unpack any other kind of archive."
            )
    if encoding is not None:
        return _strictly(data, name, encoding), None
    try:
        return data.decode(), None
    except UnicodeDecodeError as error:
        # A code page's one accented letter at the very end looks like a cut too.
        cut = "end of data" in error.reason and not data[:-1].isascii()
    leniently = data.decode(errors="replace")
    damaged = leniently.count("\ufffd")
    intact = len(leniently) - len(leniently.encode("ascii", "ignore")) - damaged
    if intact > 2 * damaged or cut:
        return _strictly(data, name, "utf-8"), None
    guess = _guess_code_page(data)
    return _strictly(data, name, guess or "utf-8"), guess


def _strictly(data: bytes, name: str, codec: str) -> str:
    try:
        return data.decode(codec).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(codec, "replace").count("\n") + 1
        if error.end >= len(data) and re.search("end of data|truncated|incomplete", error.reason):
            problem = "is cut off in the middle of a character. Export or copy it again."
        else:
            problem = (
                f"has bytes that are not {codec}. Mend that line, or name the file's encoding, "
                f"such as {option('encoding', 'cp1252')}."
            )
        raise ChatFormatError(f"{name}, line {line:,}: the file {problem}") from None


def _unmarked_utf16(data: bytes) -> str | None:
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(3, len(head) // 25, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess_code_page(data: bytes) -> str | None:
    sample = b"\n".join([line for line in data.split(b"\n") if not line.isascii()][:2000])
    sample = sample[:_SAMPLE_BYTES].rpartition(b"\n")[0] if len(sample) > _SAMPLE_BYTES else sample
    sample = sample or data[:_SAMPLE_BYTES]
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    # An accent stands among ASCII letters, where another script fills whole words.
    if sum(length for length in runs if length > 2) > 0.3 * sum(runs):
        from charset_normalizer import from_bytes

        share, codec = max(
            (sum(map(sample.decode(codec, "ignore").count, letters)) / sum(runs), codec)
            for codec, letters in _COMMON_LETTERS.items()
        )
        if share > 0.55:
            return codec
        if best := from_bytes(sample, cp_isolation=_OTHER_SCRIPTS, threshold=0.5).best():
            return best.encoding
    fits = {codec: _alphabet_fit(sample, codec) for codec in _ALPHABETS}
    codec = max(fits, key=fits.__getitem__)
    if fits[codec] < 0.95 and fits["cp1252"] >= 0:
        return "cp1252"
    return codec if fits[codec] >= 0 else None


def _alphabet_fit(sample: bytes, codec: str) -> float:
    """Return the share of accented letters that one language explains, or -1 if it cannot decode."""
    try:
        text = re.sub(r"(?<!\w)[¿¡]", "", sample.decode(codec))
    except UnicodeDecodeError:
        return -1
    letters = Counter(char for char in text if not char.isascii() and char not in _SHARED_PUNCTUATION)
    explained = max(
        sum(count for char, count in letters.items() if char in alphabet or char.lower() in alphabet)
        for alphabet in _ALPHABETS[codec]
    )
    return explained / letters.total() if letters else 1
