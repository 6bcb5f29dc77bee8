"""The keys of a template file that states a `kind`. docs/templates.md describes them for users."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Code = Annotated[int, Meta(ge=0, lt=1 << 22)]
_Size = Annotated[int, Meta(ge=1)]
_Delay = Annotated[int, Meta(ge=0, le=1000)]
_Tag = Annotated[str, Meta(min_length=1)]


class FrameSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """The keys that every kind has.

    Attributes:
        codecs: The codecs that the template fits. It fits any if this is empty.
        sample_rate: The rate of the codec, where one codec comes in several.
        codebooks: The number of codebooks that the template takes.
        codebook_size: The number of codes in each.
        max_length: The most steps that the model takes.
    """

    codecs: list[str] = []
    sample_rate: _Size | None = None
    codebooks: _Size | None = None
    codebook_size: _Size | None = None
    max_length: _Size | None = None


class TurnSpec(FrameSpec, frozen=True, kw_only=True):
    """The keys of the kinds whose rows are made of turns, each with a transcript.

    Attributes:
        text: The wording of the text with fields of the sample's JSON, or several wordings to try in turn.
        speakers: What goes before the text of the first speaker in a row, of the second, and so on.
    """

    text: str | list[str] = "{text}"
    speakers: list[_Tag] = []

    @property
    def wordings(self) -> list[str]:
        if isinstance(self.text, str):
            return [self.text]
        return self.text


class DelayedSpec(TurnSpec, frozen=True, kw_only=True, tag="frames"):
    """Text for an encoder, and frames whose codebooks may be delayed for a decoder.

    Attributes:
        bos: The code before the first frame, which also fills a codebook until its delay is over.
        pad: The code that fills a codebook after its end.
        eos: The code after the last frame, if the model has one.
        delays: The number of steps by which each codebook is late. By default none is.
        codebooks_first: The arrays that the model takes as `[codebooks, steps]`.
        bytes: If given, the text is UTF-8 with no tokenizer, and each of these strings is a single id.
        max_text_length: The most ids that the encoder takes.
    """

    bos: _Code
    pad: _Code
    eos: _Code | None = None
    delays: list[_Delay] = []
    codebooks_first: list[Literal["decoder_input_ids", "labels"]] = []
    bytes: dict[_Tag, _Code] | None = None
    max_text_length: _Size | None = None


class CsmSpec(TurnSpec, frozen=True, kw_only=True, tag="csm"):
    """Turns of text and frames in one sequence, as CSM takes them."""

    def __post_init__(self) -> None:
        if not self.wordings:
            raise ValueError("its `text` is empty")


class MoshiSpec(FrameSpec, frozen=True, kw_only=True, tag="moshi"):
    """A stream of text beside the two sides of a call, as Moshi takes them.

    Attributes:
        channels: The channel of the side that the model learns to speak, and that of the user.
        main_speaker: The label of that first side's words, where words have labels.
        times_from: Where the word times of a piece count from, unless its JSON says.
    """

    channels: tuple[_Code, _Code] = (0, 1)
    main_speaker: str = "SPEAKER_MAIN"
    times_from: Literal["piece", "recording"] | None = None

    def __post_init__(self) -> None:
        if self.channels[0] == self.channels[1]:
            raise ValueError("its two `channels` are the same")


AnyFrameSpec = DelayedSpec | CsmSpec | MoshiSpec
