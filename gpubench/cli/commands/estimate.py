"""`gpubench estimate`."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from gpubench.cli.commands.report import parse_prices
from gpubench.cli.flags import given, json_option, settings_for
from gpubench.cli.help import Command
from gpubench.options import AMOUNT, CARD_COUNT


@click.command("estimate", Command)
@click.argument("run", required=False)
@settings_for("estimate")
@click.option(
    "--card", "cards", multiple=True, metavar="NAME", help="A card, or part of its name; repeat it for several."
)
@click.option("--gpus", type=CARD_COUNT, metavar="N", help="How many cards train together. Default: 1, or the run's.")
@click.option("--tokens", type=AMOUNT, help="Give the time for this many tokens, such as 10B.")
@click.option("--examples", type=AMOUNT, help="Give the time for this many examples.")
@click.option("--price", "prices", multiple=True, metavar="CARD=X", help="The price of one card for an hour.")
@json_option
def command(
    run: str | None, cards: Sequence[str], gpus: int | None, tokens: float | None, examples: float | None,
    prices: Sequence[str], as_json: bool, **flags: Any,
) -> None:  # fmt: skip
    """Estimate whether a model fits each card, how fast it trains there on PyTorch, and what that costs.

    It needs no GPU. Given a stored RUN, it starts from that run's measured throughput.
    """
    from gpubench.execution.estimate import Question, estimate
    from gpubench.report.terminal.console import stdout, warn
    from gpubench.report.terminal.estimate import print_estimates

    estimates = estimate(Question(run, cards, gpus, tokens, examples, parse_prices(prices, "card")), given(flags))
    if as_json:
        click.echo(msgspec.json.encode(estimates).decode())
    else:
        print_estimates(stdout(), estimates)
    for notice in estimates.warnings:
        warn(notice.message)
