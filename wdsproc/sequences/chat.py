"""The chat in which Llasa's trainer wraps each row, and which a model that it has trained expects.

    stored row     TEXT_START text TEXT_END                      SPEECH_START audio SPEECH_END
    trained row    user: INSTRUCTION TEXT_START text TEXT_END    assistant: SPEECH_START audio SPEECH_END

The chat's ids are not stored, because a chat template may put the day's date into them, as Llama 3.2's does.
"""

from typing import Any

from wdsproc.sequences.layout import TemplateRecord

_INSTRUCTION = "Convert the text to speech:"
_TEXT_START = "<|TEXT_UNDERSTANDING_START|>"
_SPEECH_START = "<|SPEECH_GENERATION_START|>"


def is_for_llasa(record: TemplateRecord) -> bool:
    """Tell whether the rows have the two markers by which Llasa's trainer takes them apart."""
    return all(record.markers.get(marker) in record.row for marker in (_TEXT_START, _SPEECH_START))


def wrap_in_chat(row: list[int], record: TemplateRecord, tokenizer: Any, is_whole: bool) -> list[int]:
    """Put a row's text into the user's turn, and the rest into the assistant's.

    The tokenizer must have the markers. Unless the row `is_whole`, the assistant's turn is left open.
    """
    turns = [
        {"role": "user", "content": _INSTRUCTION + _TEXT_START},
        {"role": "assistant", "content": _SPEECH_START},
    ]
    chat = tokenizer.apply_chat_template(turns, tokenize=True, return_dict=False)
    text_place = chat.index(record.markers[_TEXT_START])
    speech_place = chat.index(record.markers[_SPEECH_START])
    before_text = chat[:text_place]
    if record.markers[_SPEECH_START] not in row:  # The row stops before its text has ended.
        return before_text + row

    speech_start = row.index(record.markers[_SPEECH_START])
    wrapped = before_text + row[:speech_start] + chat[text_place + 1 : speech_place] + row[speech_start:]
    if is_whole:
        wrapped += chat[speech_place + 1 :]
    return wrapped


def count_chat_ids(record: TemplateRecord, tokenizer: Any) -> int:
    """Return the number of ids that the chat puts before the end of a row."""
    markers = [record.markers[_TEXT_START], record.markers[_SPEECH_START]]
    return len(wrap_in_chat(markers, record, tokenizer, is_whole=False)) - len(markers)
