"""Which column of a table serves as what."""

import re
from collections.abc import Mapping, Sequence

from ... import UserError
from .spelling import words

Choices = Mapping[str, str]
"""The user's `columns.ROLE=HEADING`, by role. The heading may be `NONE`."""
NONE = "none"
SPAN = ("start", "end", "duration")

# Only what is sure, the likeliest first. For any other heading, `lookalikes` asks the user.
_HEADINGS = {
    "path": "file filename filepath audio audiopath audiofile audiofilepath wav wavpath wavfile "
    "wavfilename",
    "language": "lang label languagecode langcode languageid langid locale",
    "split": "set subset partition",
    "speaker": "speakerid spk spkid clientid artist singer speakername",
    "start": "starttime begin begintime onset offset",
    "end": "endtime stop stoptime offset",
    "duration": "length dur",
    "id": "uttid utteranceid clipid",
    **dict.fromkeys(["channel", "source", "domain", "track"], ""),
    **dict.fromkeys(["text", "lyrics", "words", "vocals"], ""),
}
ROLES = tuple(_HEADINGS)
_UNITS = ("s", "sec", "secs", "seconds", "ms", "msec", "milliseconds")


def find_roles(headings: Sequence[str], choices: Choices) -> dict[str, str]:
    """The heading of each role that has one. A choice that is not among them is passed over."""
    chosen = {role: name for role in choices if (name := _named(choices[role], headings))}
    declined = declined_roles(choices)
    declined |= set(SPAN) if "start" in declined else set()
    # A trailing underscore sets a column aside, as `data prepare` does with a dataset's `start_`.
    free = {_without_unit(name): name for name in reversed(headings) if name[-1:] != "_"}
    found: dict[str, str] = {}
    for role, others in _HEADINGS.items():
        usual = [free.get(spelling) for spelling in (role, *others.split())]
        usual = [role if role in headings else None, *usual] if role not in declined else []
        taken = {None, *found.values(), *chosen.values()}
        if heading := chosen.get(role) or next((n for n in usual if n not in taken), None):
            found[role] = heading
    return found


def declined_roles(choices: Choices) -> set[str]:
    return {role for role, name in choices.items() if name.lower() == NONE}


def parse_choices(given: Mapping[str, str]) -> dict[str, str]:
    for role in (role for role in given if role not in ROLES):
        raise UserError.unknown("role in columns.ROLE=:", role, ROLES)
    return dict(given)


def met_choices(choices: Choices, headings: Sequence[str]) -> dict[str, str]:
    return {
        r: name for r, name in choices.items() if name.lower() == NONE or _named(name, headings)
    }


def check_choices_are_met(choices: Choices, headings: Sequence[str]) -> None:
    """`headings` are those of all the corpora that the choices were made for."""
    for role in choices.keys() - met_choices(choices, headings):
        raise UserError.unknown(f"column in columns.{role}=:", choices[role], {*headings, NONE})


def _named(choice: str, headings: Sequence[str]) -> str | None:
    if choice.lower() == NONE:
        return None
    alike = (name for name in headings if _squashed(name) == _squashed(choice))
    return choice if choice in headings else next(alike, None)


def _without_unit(heading: str) -> str:
    *_, last = ["", *words(heading)]
    return _squashed(heading).removesuffix(last if last in _UNITS else "")


def _squashed(heading: str) -> str:
    """`speakerid` for `Speaker ID`, `speaker_id` and `speaker.id`."""
    return re.sub(r"[\W_]+", "", heading.casefold())
