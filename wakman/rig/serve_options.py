"""Reads the arguments of `vllm serve`, with vLLM's own parser."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from wakman.errors import UnplannedError, WakmanError, one_line


def parse_serve_options(arguments: Sequence[str]) -> Namespace:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    options: Namespace = parser.parse_args(["serve", *arguments])
    options.model = options.model_tag or options.model
    return options


def engine_config(options: Namespace) -> Any:
    """Return vLLM's config for these options, without running code that comes with the model."""
    from vllm import AsyncEngineArgs

    is_trusted, options.trust_remote_code = options.trust_remote_code, False
    try:
        return AsyncEngineArgs.from_cli_args(options).create_engine_config()
    except Exception as error:  # vLLM, pydantic and the hub each raise kinds of their own.
        if "trust_remote_code" not in str(error):
            raise WakmanError(f"vLLM would refuse to start: {one_line(error)}") from error
        kind = UnplannedError if is_trusted else WakmanError
        raise kind("its config needs code of its own, which wakman never runs") from None
