"""Short names that tell a ranking's rows apart."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..record.storage import Result
from .privacy import without_folders
from .rows import Row, grouped, setting_text, settings

_FOLLOWS = {
    **dict.fromkeys(["train.epochs", "train.batch_size", "train.lora_rank"], "tuning"),
    "layer_norm": "upstream",
}
"""Keys whose default follows another. They are named only where that other does not tell them."""
_SHORTENED_GROUPS = ("head_options", "augmentation")


class Name(NamedTuple):
    title: str
    """The upstream, or for a fusion what kind it is."""
    settings: dict[str, str]
    members: Sequence[str] = ()
    """A fusion's, with their settings."""

    def __str__(self) -> str:
        start = f"{self.title}({', '.join(self.members)})" if self.members else self.title
        return " ".join([start, *(f"{key}={value}" for key, value in self.settings.items())])


def fusion_name(members: Sequence[str]) -> Name:
    counted = [f"{n} × {name}" if n > 1 else name for name, n in Counter(members).items()]
    return Name("fusion" if members[1:] else "calibrated", {}, counted)


def row_names(rows: Sequence[Row]) -> list[Name]:
    systems = [row.runs[0].members or [row.result] for row in rows]
    parts = iter(system_names([result for results in systems for result in results]))
    names = []
    for row, results in zip(rows, systems, strict=True):
        own = [next(parts) for _ in results]
        names.append(fusion_name(list(map(str, own))) if row.is_fused else own[0])
    # Two checkpoints, or two plugins in different folders, may still go by one name.
    uses = Counter(map(str, names))
    return [
        name._replace(settings=name.settings | {"id": row.id[:6]}) if uses[str(name)] > 1 else name
        for row, name in zip(rows, names, strict=True)
    ]


def system_names(results: Sequence[Result]) -> list[Name]:
    """Each run's upstream, and the settings that it does not share with all the others."""
    texts = [
        {key: setting_text(value) for key, value in settings(result).items()}
        | {"upstream": without_folders(result["upstream"]["name"])}
        for result in results
    ]
    uses = Counter(item for text in texts for item in text.items())
    cases = {(k, t.get(cause), t[k]) for t in texts for k, cause in _FOLLOWS.items() if k in t}
    variety = Counter((key, cause) for key, cause, _ in cases)
    short = _short_keys({key for key, _ in uses})

    def tells(key: str, text: dict[str, str]) -> bool:
        if key in _FOLLOWS:
            return variety[key, text.get(_FOLLOWS[key])] > 1
        return key != "upstream" and uses[key, text[key]] < len(texts)

    return [
        Name(text["upstream"], {short[key]: text[key] for key in text if tells(key, text)})
        for text in texts
    ]


def _short_keys(keys: set[str]) -> dict[str, str]:
    """`head_options.gaussians` is `gaussians`, unless that could be taken for another key."""

    def last_part(key: str) -> str:
        group, _, name = key.partition(".")
        return name if group in _SHORTENED_GROUPS else key

    alike = grouped(keys | {"seed", "id"}, last_part)
    return {key: key if len(alike[last_part(key)]) > 1 else last_part(key) for key in keys}
