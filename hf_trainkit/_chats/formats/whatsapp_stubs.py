# ruff: noqa: RUF001
"""What WhatsApp writes in a person's name: stand-ins for media, calls and deleted messages."""

import re
from collections import Counter

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.threads import Drop
from hf_trainkit._chats.times import DIRECTION_MARKS

LRM = "\u200e"


def _phrases(listing: str) -> frozenset[str]:
    return frozenset(phrase.strip() for phrase in re.split(r"[|\n]", listing) if phrase.strip())


# Android, in angle brackets.
_OMITTED = _phrases("""
    Medien ausgelassen | Media eliminati | Medya atlanmış | Медиа пропущены | 媒体省略 | 미디어 생략
    Media omitted | Video note omitted | View once voice message omitted | Medien ausgeschlossen
    Medien weggelassen | Multimedia omitido | Archivo omitido | Médias omis | Fichier omis | Media omessi
    Media omesso | Mídia oculta | Mídia omitida | Arquivo de mídia oculto | Ficheiro não revelado
    Media weggelaten | Media tidak disertakan | Medya dahil edilmedi | Pominięto multimedia
    Без медиафайлов | Без медіафайлів | Media har utelämnats | Mediet er udeladt | Medier udeladt
    Uten vedlegg | Media jätetty pois | Média vynechány | Hiányzó média | Fișier media omis
    Fitxers multimèdia omesos | המדיה לא נכללה | מדיה לא נכללה | تم استبعاد الوسائط | मीडिया के बिना
    省略影音内容 | 忽略多媒體檔 | 媒體已略去 | メディアなし | 미디어 파일 제외됨
""")
_DELETED = _phrases("""
    This message was deleted | You deleted this message | Diese Nachricht wurde gelöscht
    Du hast diese Nachricht gelöscht | Se eliminó este mensaje | Este mensaje fue eliminado
    Eliminaste este mensaje | Ce message a été supprimé | Vous avez supprimé ce message
    Questo messaggio è stato eliminato | Hai eliminato questo messaggio | Mensagem apagada
    Esta mensagem foi apagada | Essa mensagem foi apagada | Você apagou esta mensagem
    Você apagou essa mensagem | Apagou esta mensagem | Dit bericht is verwijderd
    U hebt dit bericht verwijderd | Je hebt dit bericht verwijderd | Pesan ini telah dihapus
    Pesan ini dihapus | Anda menghapus pesan ini | Anda telah menghapus pesan ini | Bu mesaj silindi
    Bu mesajı sildiniz | Ta wiadomość została usunięta | Usunąłeś(-ęłaś) tę wiadomość
    Данное сообщение удалено | Вы удалили данное сообщение | Это сообщение удалено
    Det här meddelandet raderades | Du raderade det här meddelandet | Tämä viesti poistettiin
    Poistit tämän viestin | הודעה זו נמחקה | מחקת הודעה זו | מחקת את ההודעה הזו | تم حذف هذه الرسالة
    لقد حذفت هذه الرسالة | 这条消息已被删除 | 此訊息已刪除 | このメッセージは削除されました
    삭제된 메시지입니다
""")
_NOTICES = _phrases("""
    Пропущенный аудиозвонок | Пропущенный видеозвонок | Пропущенный голосовой вызов
    Cevapsız sesli arama | Cevapsız görüntülü arama
    Missed voice call | Missed video call | Missed group voice call | Missed group video call
    Waiting for this message | Waiting for this message. This may take a while | Verpasster Sprachanruf
    Verpasster Videoanruf | Llamada perdida | Llamada de voz perdida | Videollamada perdida
    Appel vocal manqué | Appel vidéo manqué | Chiamata vocale persa | Videochiamata persa
    Chamada de voz perdida | Chamada de vídeo perdida | Gemiste spraakoproep | Gemiste video-oproep
""")
_EDITED = _phrases("""
    This message was edited | Diese Nachricht wurde bearbeitet | Se editó este mensaje
    Ce message a été modifié | Questo messaggio è stato modificato | Mensagem editada
    Esta mensagem foi editada | Dit bericht is bewerkt | Pesan ini diedit | Bu mesaj düzenlendi
    Ta wiadomość została edytowana | Сообщение изменено | ההודעה נערכה | تم تعديل هذه الرسالة
""")
_ATTACHED = _phrases("""
    dosya eklendi | файл прикреплен | ファイル添付 | 附件
    file attached | Datei angehängt | archivo adjunto | fichier joint | file allegato | arquivo anexado
    ficheiro anexado | bestand bijgevoegd | file terlampir | dosya ekli | файл добавлен | קובץ מצורף
    الملف مرفق
""")
_BRACKETED = re.compile(r"<([^<>\n]{2,60})>")
_LAST_BRACKETS = re.compile(rf"([{DIRECTION_MARKS}]?)<([^<>\n]{{2,60}})>$")
_ANDROID_FILE = re.compile(r"(.{1,200}\.\w{2,5}) \(([^()]{2,30})\)")
_NUMBERED_FILE = re.compile(r"[A-Z]{3}-\d{8}-WA\d+\.\w*")
_IOS_FILE = re.compile(r"<[^<>:：]{2,30}(?:: |： ?)([^<>]+\.\w{2,5})>")
_DOCUMENT_TITLE = re.compile(r"[^\n]*\.\w{2,5}|[^\n]* • \W*\d+[^\n•]{0,20}")
_OTHER_MEDIA = re.compile(
    r"null|live location shared|[^\s:]{2,20} ?: https://maps\.google\.com/\?q=[-\d.,]+"
    r"|[A-ZÀ-Ý]+ ?:\n.+(?:\n[A-ZÀ-Ý]+ ?: .* \(\d+ \w+\))+"  # A poll.
)
_IOS_MEDIA = re.compile(r"(?:image|video|audio|sticker|GIF|document|Contact card|video note) omitted")
_IOS_MEDIA_WORD = re.compile(
    r"(?i)omit|weggela|absent|omis|omess|ocult|dahil|отсутств|<.*>|^POLL:|https://maps"
)
_ENCRYPTION_NOTICE = re.compile(
    r"Messages (?:and calls|to this \w+(?: and calls)?) are .{0,20}end-to-end encrypt.*"
)
_MEDIA_WORD = re.compile(r"(?i)m[eéií]d[iy]|мед[иі]|媒[体體]|メディア|미디어|מדיה|وسائط|πολυμέσ")
_REPEATS_OF_A_STUB = 3


class Stubs:
    """Tells typed text from stand-ins, within one chat."""

    def __init__(self, bodies: list[str], document: Document, *, ios: bool) -> None:
        self._document = document
        # iOS opens all its own words with an invisible mark, unless an editor has stripped them.
        self._marked = ios and any(body.startswith(LRM) for body in bodies)
        self._ios = ios
        self._omitted = _OMITTED
        bracketed = Counter(match[1] for body in bodies if (match := _BRACKETED.fullmatch(_bare(body))))
        if not ios and bracketed and _OMITTED.isdisjoint(bracketed):
            phrase, count = bracketed.most_common(1)[0]
            words = phrase[0].isalpha() and not phrase.islower() and (" " in phrase or not phrase.isascii())
            if words and (count >= _REPEATS_OF_A_STUB or _MEDIA_WORD.search(phrase)):
                self._omitted = frozenset([phrase])
                document.warn(f"<{phrase}> was taken for WhatsApp's stand-in for media, and dropped.")

    def typed_text(self, body: str, *, flagged: bool) -> str | Drop:
        """Return what the person typed, or why there is nothing. iOS flags the line of an attachment."""
        body = body.strip()
        if self._ios and (file := _IOS_FILE.search(body)):
            self._document.attachments.add(file[1])
        if self._marked and body.startswith(LRM) and not _bare(body).startswith("@"):
            if _stock(body) in _DELETED:
                return Drop.DELETED
            return Drop.MEDIA if flagged or _IOS_MEDIA_WORD.search(_bare(body)) else Drop.NOTICE
        if edited := body.endswith(">") and _LAST_BRACKETS.search(body):
            mark, phrase = edited.groups()
            if phrase.rstrip(".") in _EDITED or (self._ios and mark and not _IOS_FILE.search(body)):
                body = body[: edited.start()].rstrip()
        if self._ios and LRM in body:
            caption, _, stub = body.rpartition(LRM)
            if _IOS_MEDIA.fullmatch(stub) or _IOS_FILE.fullmatch(stub) or (flagged and len(stub) < 30):
                caption = _bare(caption)
                return caption if caption and not _DOCUMENT_TITLE.fullmatch(caption) else Drop.MEDIA
        first, _, caption = body.partition("\n")
        if self._is_media_line(_bare(first)):
            return caption.strip() or Drop.MEDIA
        if not self._marked and (reason := self._stock_reason(body)):
            return reason
        return body if _bare(body) else Drop.EMPTY

    def _is_media_line(self, line: str) -> bool:
        if line.endswith(">"):
            return line[0] == "<" and (
                line[1:-1] in self._omitted or bool(self._ios and _IOS_FILE.fullmatch(line))
            )
        file = line.endswith(")") and _ANDROID_FILE.fullmatch(line)
        if file and (file[2] in _ATTACHED or _NUMBERED_FILE.fullmatch(file[1])):
            self._document.attachments.add(file[1])
            return True
        return False

    def _stock_reason(self, body: str) -> Drop | None:
        stock = _stock(body)
        if stock in _DELETED:
            return Drop.DELETED
        if stock in _NOTICES or (self._ios and _ENCRYPTION_NOTICE.fullmatch(stock)):
            return Drop.NOTICE
        if _OTHER_MEDIA.fullmatch(_bare(body)) or (self._ios and _IOS_MEDIA.fullmatch(_bare(body))):
            return Drop.MEDIA
        return None


def _bare(text: str) -> str:
    return text.strip(f"{DIRECTION_MARKS} \n")


def _stock(text: str) -> str:
    return _bare(text).removesuffix(".").removesuffix("。")
