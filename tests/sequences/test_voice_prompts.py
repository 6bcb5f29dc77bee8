"""`Template.after` gives the start of the row that a passage of several samples makes."""

import numpy as np
import pytest

from tests.support.rows import SHARDS, small, speech  # noqa: F401
from tests.support.speech_models import fit, stored_sample
from wdsproc import UsageError
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.rows import Passage


@pytest.mark.parametrize(
    "content", ['extends: tts\ntext: "{speaker}: {text}"', "row: [text, audio]\ncodebooks: 8"]
)
def test_a_prompt_continues_from_earlier_turns(speech, small, tmp_path, content):  # noqa: F811
    (tmp_path / "own.yaml").write_text(content)
    maker = fit(speech, tmp_path / "own.yaml", small)
    turns = [(fields, codes) for _, fields, codes in SHARDS["train/0"][:3]]
    samples = [stored_sample(fields, mimi=codes) for fields, codes in turns]
    (passage,) = maker.encode([Passage(samples, context=2)], ["text"])
    row = passage.arrays["input_ids"].tolist()

    template = maker.make_template(CodecRecord(), None)
    voice = template
    for fields, codes in turns[:2]:
        voice = voice.after(fields["text"], codes, **fields)
    fields, codes = turns[2]
    prompt = voice.prompt(**fields)
    assert prompt == row[: len(prompt)] and len(row) - len(prompt) == codes.size + (voice.end_id is not None)
    assert voice.prompt(codes=codes, **fields) == row
    assert np.array_equal(voice.codes(row), codes)
    assert len(template.prompt(**fields)) < 30

    with pytest.raises(UsageError, match="is audio"):
        voice.codes(prompt)
    with pytest.raises(UsageError, match="needs its text and its codes"):
        template.after(None, codes)
