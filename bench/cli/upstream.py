"""`lidbench upstream ...`"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .output import Json, report, table

app = typer.Typer(help="List, create and check upstreams.")


@app.command("list")
def list_cards(as_json: Json = False) -> None:
    """Show every upstream that has a name."""
    from ...upstreams.card import CARD_KEYS
    from ...upstreams.registry import cards

    def work() -> list[dict[str, Any]]:
        return [{key: getattr(card, key) for key in CARD_KEYS} for card in cards().values()]

    def show(rows: list[dict[str, Any]]) -> None:
        keys = ["name", "summary", "languages", "licence"]
        table(keys, ([row[key] for key in keys] for row in rows))
        print("\nAlso: hf:ID_OR_DIR, s3prl:NAME, fairseq:PATH, card.yaml, file.py:Class, A@6+B")

    report(work, as_json, show)


@app.command()
def new(
    name: str,
    out: Annotated[Path, typer.Option(help="Where to write the two files.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write a working plugin and its card."""
    from ...upstreams import scaffold

    def show(paths: dict[str, str]) -> None:
        print(f"Wrote {paths['plugin']} and {paths['card']}. Edit them, then:")
        card = shlex.quote(paths["card"])
        print(f"  lidbench upstream check {card}\n  lidbench demo upstream=fbank,{card}")

    def work() -> dict[str, str]:
        return dict(zip(("plugin", "card"), map(str, scaffold.new(name, out)), strict=True))

    report(work, as_json, show)


@app.command()
def check(name: str, device: str = "auto", precision: str = "auto", as_json: Json = False) -> None:
    """Test an upstream against the contract. Exits with 1 if it fails."""
    from ...upstreams import check
    from ..ranks import choose_device

    def work() -> dict[str, Any]:
        findings = check.check(name, str(choose_device(device)), precision)
        passed = all(finding.passed for finding in findings)
        return {"upstream": name, "passed": passed, "checks": list(map(asdict, findings))}

    def show(document: dict[str, Any]) -> None:
        checks = document["checks"]
        rows = (["ok" if c["passed"] else "FAILED", c["name"], c["detail"]] for c in checks)
        table(["result", "check", "detail"], rows)
        for failed in (finding for finding in checks if not finding["passed"]):
            print(f"\nTo fix '{failed['name']}': {failed['fix']}")

    if not report(work, as_json, show)["passed"]:
        raise typer.Exit(1)
