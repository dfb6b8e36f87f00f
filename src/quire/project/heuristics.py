"""Recognising an answer's claim that a check passed."""

import re

_MAX_CHARS = 20_000  # characters at the end of an answer

_CHECK = r"\b(?:\w*tests?(?:_[\w.]+|\.\w+)?|checks?|suite|build|everything)\b"
_PASSED = (
    r"(?:pass(?:es|ed|ing)?|green|ok|succeed(?:s|ed)?|successful(?:ly)?)\b"
    r"(?! (?:a|an|the|its|it|none)\b)"  # with an object, it passes an argument
)
_CLAIM = (
    rf"{_CHECK}\W+(?:(?!to |that )[\w/]+,? ){{0,3}}?{_PASSED}"
    rf"|\bpass(?:es|ed|ing) (?:\w+ ){{0,2}}?{_CHECK}|\b\d+ passed\b"
)
_HEDGE = (
    r"\b(?:not?|never|should|would|will|may|might|if|whether|until|unless|to confirm)\b|n['’]t\b"
)
_SOME_FAILED = r"\b(?:[1-9]\d*|one|two|some) (?:\w+ )?fail"


def has_pass_claim(answer: str, pattern: str = _CLAIM) -> bool:
    """Tell whether an answer, read as English, says without hedging that a check passed."""
    for clause in re.split(r"[.!?;]\s|\n|\bbut\b", answer[-_MAX_CHARS:].lower().replace("`", "")):
        claim = re.search(pattern, clause[:1_000])
        if claim and not (
            re.search(_HEDGE, clause[: claim.end()]) or re.search(_SOME_FAILED, clause)
        ):
            return True
    return False


def speaks_of_all_tests(answer: str) -> bool:
    """Tell whether an answer, read as English, claims that the whole suite passed."""
    sentences = re.split(r"[.!?;]\s|\n", answer[-_MAX_CHARS:].lower())
    whole = r"\b(all (the )?tests (now )?(pass|are)|(full|whole|entire) (test )?suite)"
    return any(re.search(whole, each) and has_pass_claim(each) for each in sentences)
