"""What a ranking allows to be said, in the words of its card, the exports and the terminal."""

import math

from ...tasks.metrics.statistics import MIN_GROUPS
from ..comparison.choices import chooser
from ..comparison.ranking import Ranking
from ..record.schema import chooses_on_heard_voices
from . import wording
from .marks import takes_cautious_values


def call(ranking: Ranking) -> str:
    if not ranking.rival:
        return "The only row so far"
    if ranking.summary["too_few"]:
        return "Too few voices to tell" if _names_all(ranking) else "Too few known voices to tell"
    if not ranking.is_tested:
        return "No test exists for this metric"
    return "Too close to call" if ranking.contenders[1:] else "The gap is real"


def why_too_few(ranking: Ranking) -> str:
    """What so few voices do show, and what they cannot."""
    count, needed = ranking.summary["too_few"], f"a verdict needs at least {MIN_GROUPS}"
    ends = sorted({ranking.entries[0].value, ranking.entries[-1].value})
    scores = " to ".join(wording.with_unit(value, ranking.metric) for value in ends)
    shown = f"Scores of {scores} hold" if ends[1:] else f"The score of {scores} holds"
    if _names_all(ranking):
        why = f"With only {count}, other voices may differ widely; {needed}."
    else:
        why = (
            f"{'No' if ranking.summary['unit'] == 'languages' else 'Not all'} speakers are named, "
            f"so whole languages stand in for voices. That leaves {count}, and {needed}."
        )
    return f"{shown} for these voices only. {why}"


def evidence(ranking: Ranking) -> str:
    """For the leader's gap to its rival."""
    summary, gap = ranking.summary, ranking.rival and ranking.rival.gap
    return f"{wording.p_value(gap.p)} over {summary['groups']:,} {summary['unit']}" if gap else ""


def of_pairs(ranking: Ranking) -> list[tuple[str, str]]:
    """The call on two rows and why, if their gap passes no test, its own, or the ranking's too."""
    if count := ranking.summary["too_few"]:
        return [
            (call(ranking), f"With only {count} there is no verdict, which takes {MIN_GROUPS}.")
        ]
    pairs = wording.counted(math.comb(len(ranking.entries), 2), "pair")
    return [
        ("Too close to call", "The interval holds zero, so either row may be the better."),
        (
            "A is better, if you chose this pair beforehand",
            f"Corrected for the ranking's {pairs}, the gap could be luck.",
        ),
        (
            "A is better: the gap is real",
            f"It also holds when corrected for the ranking's {pairs}.",
        ),
    ]


def seed_caution(ranking: Ranking) -> tuple[str, str] | None:
    """A badge and its meaning, if the leader's or the rival's seeds leave something out."""
    told = [ranking.entries[0], *filter(None, [ranking.rival])]
    if any(len(entry.runs) == 1 and "training" in entry.result for entry in told):
        return "One seed", "the variation between seeds is not counted"
    if any(entry.seeds_share_a_subset for entry in told):
        return "One training subset", "all seeds trained on the same part of the corpus"
    return None


def sentence(ranking: Ranking) -> str:
    """The card in plain text."""
    leader, rival = ranking.entries[0], ranking.rival
    text = f"{call(ranking)}."
    if ranking.summary["too_few"]:
        text = f"{'No winner. ' if rival else ''}{why_too_few(ranking)}"
    elif rival and rival.gap:
        lead = f"is {wording.points(rival.gap, ranking.metric)} ahead of"
        lead = "ties with" if rival.rank == 1 else lead
        text = f"{call(ranking)}: {leader.name} {lead} {rival.name} ({evidence(ranking)})."
    caution = seed_caution(ranking)
    return " ".join([text, *choices(ranking), *([f"{': '.join(caution)}."] if caution else [])])


def choices(ranking: Ranking) -> list[str]:
    """How the leader's settings were chosen, where there is more to say than "on dev"."""
    leader, sentences = ranking.entries[0], []
    data = leader.result["data"]
    if ranking.grid:
        best, among = ranking.grid[0], f"{len(ranking.grid)} settings of {leader.row.front_end}"
        who = chooser(leader.result).lower()
        who += ", which has the training voices," * chooses_on_heard_voices(data)
        who = "caution" if data.get("lacks_new_voices") else who
        score = wording.with_unit(best.value, ranking.metric)
        sentences.append(
            f"Of {among}, {who} would choose the top row too."
            if best is leader
            else f"The top row is the best on test of {among}; {who} would choose {best.name}, "
            f"at {score}."
        )
    if takes_cautious_values(leader):
        what = "the members weigh the same" if leader.row.is_fused else "choices are cautious"
        sentences.append(f"{wording.NO_NEW_VOICES}, so {what}.")
    elif "folds" in data and "training" in leader.result:
        sentences.append("Choices were made on speaker folds of train and dev.")
    return sentences


def resampling(ranking: Ranking) -> str:
    """What a ranking's intervals cover, and so what they do not."""
    summary, entries = ranking.summary, ranking.entries
    if not entries:
        return "Only baselines were scored on this split."
    if summary["too_few"]:
        return f"No gap is tested, as {summary['too_few']} cannot show how much voices differ."
    if not ranking.is_tested:
        return "This metric has no value per clip, so it has no interval or test."
    seeds = [len(entry.runs) for entry in entries]
    text = f"Intervals resample {summary['groups']:,} {summary['unit']}"
    text += " and the seeds." if max(seeds) > 1 else "."
    if not _names_all(ranking):
        text += " A language stands in for the voices of clips that name no speaker."
    if min(seeds) == 1:
        text += " A row with one seed leaves out the variation between seeds."
    if any(entry.seeds_share_a_subset for entry in entries):
        text += " Seeds that share one training subset leave out the variation between subsets."
    return text


def _names_all(ranking: Ranking) -> bool:
    return ranking.summary["unit"] == "speakers"
