"""The command line. Its flags are generated from the settings, and heavy imports wait."""

import gc
import json
import os
import sys
import types
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import (
    FIXED_FOR_A_RUN,
    NOT_FOR_COMPARING,
    CheckSettings,
    ComparisonSettings,
    EvaluationSettings,
    Group,
    RewardServerSettings,
    RewardSettings,
    ServiceSettings,
    Settings,
)

FIRST = ["env", "reward", "port", "budget", "iterations", "episodes", "method", "minimize", "out"]
NOT_FOR_EVALUATING = (
    Settings.model_fields.keys()
    - {*RewardSettings.model_fields}
    - {"policy", "known_reward", "sampling", "quiet"}
)


def _option(name: str, field: FieldInfo, show_default: bool) -> Callable[..., Any]:
    """Values stay text here. The settings convert them, and say what is wrong with them."""
    kind: Any = field.annotation
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is typing.Annotated:
        kind = typing.get_args(kind)[0]
    flag, origin = f"--{name.replace('_', '-')}", typing.get_origin(kind)
    text, _, default = " ".join((field.description or "").split()).partition(" [default: ")
    if not default and isinstance(field.default, int | float | str | tuple) and field.default != "":
        default = "" if kind is bool else f"{field.default}]"
    options: dict[str, Any] = {
        "help": f"{text} [default: {default}" if default and show_default else text
    }
    if kind is bool:
        return click.option(
            f"{flag}/--no-{flag[2:]}" if field.default is None else flag,
            default=None,
            is_flag=True,
            **options,
        )
    if origin is typing.Literal:
        options["metavar"] = "|".join(typing.get_args(kind))
    elif origin is list:
        options["multiple"] = True
    elif origin is tuple:
        options |= {"nargs": 2, "metavar": "LOW HIGH"}
    elif origin is dict:
        options |= {"type": json.loads, "metavar": "JSON"}
    else:
        options["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")
    return click.option(flag, **options)


def flags(
    group: type[Group], *without: str, defaults: bool = True, config: bool = True
) -> Callable[..., Any]:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        names = [name for name in dict.fromkeys([*FIRST, *sorted(group.model_fields)])]
        if config:
            option = click.option("--config", metavar="FILE", help="A TOML file of settings.")
            command = option(command)
        for name in reversed(names):
            if name in group.model_fields and name not in without:
                command = _option(name, group.model_fields[name], defaults)(command)
        return command

    return decorate


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="pgkq")
def commands() -> None:
    """Reinforcement learning for problems where the reward is the expensive part."""


@commands.command()
@click.argument("env", required=False)
@flags(Settings, "env")
def train(**options: Any) -> None:
    """Train a policy on ENV.

    ENV is a Gymnasium id, module:Id-v0, or path/to/file.py:factory.
    """
    from pgkq.config import gather

    Settings.parse(gather(_given(options))[0])  # so that a typo is answered before torch loads
    from pgkq import api

    api.train(**_given(options))


@commands.command()
@click.argument("dir")
@flags(Settings, *FIXED_FOR_A_RUN, defaults=False)
def resume(dir: str, **options: Any) -> None:
    """Continue the run in DIR, or extend it with a larger budget."""
    from pgkq import api

    api.resume(dir, **_given(options))


@commands.command()
@click.argument("dir")
@flags(EvaluationSettings, config=False)
@flags(Settings, *NOT_FOR_EVALUATING, defaults=False, config=False)
def evaluate(dir: str, **options: Any) -> None:
    """Measure the policy in DIR on fresh paid episodes. Other flags change the run's settings."""
    from pgkq import evaluation

    evaluation.evaluate(dir, **_given(options))


@commands.command()
@click.argument("dirs", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="FILE", help="[default: report.html, in DIR if there is one]")
def report(dirs: tuple[str, ...], out: str | None) -> None:
    """Write one HTML page about these runs."""
    from pgkq import reporting

    click.echo(reporting.report(*dirs, out=out))


@commands.command()
@click.argument("dir")
@click.option("--out", metavar="FOLDER", help="[default: export/ in DIR]")
@click.option("--policy", metavar="TEXT", help="Where the run's own RLModule is now.")
def export(dir: str, out: str | None, policy: str | None) -> None:
    """Write the policy as ONNX, the ledger as CSV, and the best scored episode as JSON."""
    from pgkq import exporting

    click.echo("\n".join(map(str, exporting.export(dir, out, policy))))


@commands.command()
@click.argument("env", required=False)
@click.option("--yes", is_flag=True, help="Don't ask before paying.")
@flags(ComparisonSettings, "env", *NOT_FOR_COMPARING)
def compare(yes: bool, **options: Any) -> None:
    """Train on ENV with pgkq, with random choice, and with plain PPO, each on the same budget."""
    from pgkq import comparison

    ask = partial(click.confirm, "Go on?", abort=True) if sys.stdin.isatty() and not yes else None
    comparison.compare(confirm=ask, **_given(options))


@commands.command()
@click.argument("mirror")
@click.argument("dir")
def fetch(mirror: str, dir: str) -> None:
    """Make the run folder DIR from the copy that --mirror kept."""
    from pgkq import mirror as mirrors

    mirrors.fetch(mirror, dir)


@commands.command()
@click.argument("reward", required=False)
@flags(RewardServerSettings, "reward", "info_keys")
def serve(**options: Any) -> None:
    """Serve REWARD over gRPC."""
    from pgkq import services

    services.serve(**_given(options))


@commands.command()
@flags(ServiceSettings, "headers", "ca_file")
def selector(**options: Any) -> None:
    """Serve a selector, for runs that name it with --selector."""
    from pgkq import services

    services.serve_selector(**_given(options))


@commands.command()
@click.argument("reward", required=False)
@flags(CheckSettings, "reward")
def check(**options: Any) -> None:
    """Try REWARD on a few episodes, and say what a run would take."""
    from pgkq import check

    check.check(**_given(options))


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its faults reach the user in our own words
    gc.set_threshold(10_000)  # at 700, collecting takes a tenth of the time that imports do
    try:
        commands(prog_name="pgkq", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        click.echo(f"pgkq: {error.format_message()}", err=True)
        sys.exit(2)
    except PgkqError as error:
        click.echo(f"pgkq: {error}", err=True)
        sys.exit(1)
    except click.Abort:
        sys.exit(130)
