"""Turn one sample's codes back into sound, with the publisher's decoder."""

from argparse import ArgumentParser, Namespace

from wdsproc.cli import codec_options, options
from wdsproc.cli.output import print_result


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="OUT", help="the output folder, local or s3://")
    parser.add_argument("key", metavar="KEY", help="the sample's key")
    parser.add_argument("-o", "--out", required=True, metavar="FILE.wav", help="the file to write")
    parser.add_argument("--shard", metavar="NAME", help="where several shards have the key")
    parser.add_argument("--field", help="where the sample has several streams, such as mimi or en.mimi")
    codec_options.add_stored_codec_flags(parser)
    options.add_transfer_flags(parser)


def run(arguments: Namespace) -> int:
    from wdsproc.inspecting.listening import listen

    result = listen(
        arguments.folder,
        arguments.key,
        arguments.out,
        shard=arguments.shard,
        field=arguments.field,
        codecs=codec_options.make_stored_codec_settings(arguments),
        device=arguments.device,
        transfer=options.make_transfer(arguments),
    )
    line = f"{result['path']}: {result['seconds']:.2f} s at {result['rate']} Hz, from {result['field']}"
    print_result(arguments, result, [line])
    return 0
