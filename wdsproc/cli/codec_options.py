"""The flags that choose and set up codecs, and the `CodecSettings` that they become.

A job can have several codecs. A flag such as `--codebooks 8` sets every chosen codec that has that option,
and `--codebooks mimi=8` sets one of them. So each of these flags can be given more than once.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Sequence
from typing import Any

from wdsproc.cli.options import collect_set_flags, split_names
from wdsproc.codecs.registry import CODECS, find_codec
from wdsproc.codecs.settings import CODEC_OPTIONS, ENGINES, KERNELS, PRECISIONS, CodecSettings
from wdsproc.core.errors import UsageError

_FLAGS_FOR_ALL_CODECS = ("engine", "precision", "kernels", "device", "allow_pickle")


def add_codec_flags(parser: ArgumentParser, options: Sequence[str] = tuple(CODEC_OPTIONS)) -> None:
    """Add a flag for each of these codec options, and `--device`."""
    group = parser.add_argument_group(
        "codecs", "A setting is for every chosen codec that has it, or NAME=VALUE."
    )
    for option in options:
        _, metavar, description, negation_text = CODEC_OPTIONS[option]
        codecs_with_option = [name for name, entry in CODECS.items() if option in entry.options]
        if len(codecs_with_option) == 1:
            description = f"{codecs_with_option[0]}: {description}"
        if metavar:
            group.add_argument(_flag_of(option), action="append", metavar=metavar, help=description)
        else:  # The option is a switch, which takes no value.
            group.add_argument(_flag_of(option), action="append_const", const="yes", help=description)
        if negation_text:
            flag = _flag_of(f"no_{option}")
            group.add_argument(flag, dest=option, action="append_const", const="no", help=negation_text)
    if "kmeans" in options:
        group.add_argument("--allow-pickle", action="store_true", help="trust a pickled --kmeans file")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: the local rank's GPU, if any)")


def add_engine_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose how a codec's arithmetic is done."""
    parser.add_argument("--engine", choices=ENGINES, default=CodecSettings.engine, help="default %(default)s")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default=CodecSettings.precision,
        help="only fp32, the default, is exact",
    )
    parser.add_argument(
        "--kernels",
        choices=KERNELS,
        default=CodecSettings.kernels,
        help="of the fast engine (default %(default)s: the fastest that are safe on the device)",
    )


def add_stored_codec_flags(parser: ArgumentParser) -> None:
    """Add the flags of `verify`, `listen` and `report`, which load the codecs that made a folder."""
    parser.add_argument(
        "--codec", metavar="MODULE:FACTORY", help="trust this codec of your own, if it made OUT"
    )
    add_codec_flags(parser, ("weights", "kmeans"))


def make_stored_codec_settings(arguments: Namespace) -> list[CodecSettings]:
    """Return settings for every built-in codec and each trusted one, as any may have made the folder."""
    trusted_names = split_names(arguments.codec or "")
    unique_names = list(dict.fromkeys([*CODECS, *trusted_names]))
    return make_codec_settings(arguments, unique_names)


def make_codec_settings(arguments: Namespace, codec_names: Sequence[str]) -> list[CodecSettings]:
    """Return the settings of each named codec. Raises UsageError for a flag that fits none of them."""
    if not codec_names or len(set(codec_names)) < len(codec_names):
        raise UsageError("--codec takes one or more names, each once")
    entries = {name: find_codec(name) for name in codec_names}
    shared_values = collect_set_flags(arguments, _FLAGS_FOR_ALL_CODECS)
    values_by_codec: dict[str, dict[str, Any]] = {name: dict(shared_values) for name in codec_names}

    for option, (parse, metavar, _, _) in CODEC_OPTIONS.items():
        flag = _flag_of(option)
        texts = getattr(arguments, option, None) or []
        # The texts of the form NAME=VALUE are applied last, so that they win.
        for text in sorted(texts, key=lambda text: text.partition("=")[0] in codec_names):
            named_codec, value = _split_codec_name(text, codec_names)
            targets = [name for name in codec_names if option in entries[name].options]
            if named_codec is not None:
                targets = [name for name in targets if name == named_codec]
            if not targets:
                chosen = ", ".join(codec_names)
                raise UsageError(f"{flag} {text} applies to none of the chosen codecs ({chosen})")
            try:
                parsed_value = parse(value)
            except ValueError:
                raise UsageError(f"{flag} takes {metavar} or NAME={metavar}, not {text!r}") from None
            for name in targets:
                values_by_codec[name][option] = parsed_value
    return [CodecSettings(name, **values) for name, values in values_by_codec.items()]


def _split_codec_name(text: str, codec_names: Collection[str]) -> tuple[str | None, str]:
    """Split NAME=VALUE. A text that begins with no codec's name, such as a path with "=", is all value."""
    name, equals_sign, value = text.partition("=")
    if equals_sign and (name in codec_names or name in CODECS):
        return name, value
    return None, text


def _flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"
