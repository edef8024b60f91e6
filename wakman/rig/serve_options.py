"""Reads the arguments of `vllm serve`, with vLLM's own parser."""

from argparse import Namespace
from collections.abc import Sequence


def parse_serve_options(arguments: Sequence[str]) -> Namespace:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    options: Namespace = parser.parse_args(["serve", *arguments])
    options.model = options.model_tag or options.model
    return options
