"""Regular English inflection."""

import re

_SHORT_SYLLABLE = re.compile(r"[^aeiou]*[aeiou][^aeiouwxy]")


def inflect_verb(verb: str) -> tuple[str, str]:
    """Return the past tense and the present participle of a regular verb.

    >>> inflect_verb("hop"), inflect_verb("bake"), inflect_verb("cry")
    (('hopped', 'hopping'), ('baked', 'baking'), ('cried', 'crying'))
    """
    stem = verb + verb[-1] if _SHORT_SYLLABLE.fullmatch(verb) else verb
    past = re.sub(r"(?<=[^aeiou])y$", "i", stem).removesuffix("e") + "ed"
    return past, re.sub(r"(?<=\w[^eo])e$", "", re.sub("ie$", "y", stem)) + "ing"


def get_inflected_forms(word: str) -> list[str]:
    """Return `word` and its regular inflections as a noun or a verb. "hop" gives "hopped", but not "hoped"."""
    if not (word.isascii() and word.isalpha()) or (len(word) < 3 and word not in ("go", "do")):
        return [word]
    forms = [word, word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")]
    past, participle = inflect_verb(word)
    if word.endswith("y") and word[-2] not in "aeiou":
        return [*forms, word[:-1] + "ies", past, participle]
    if word.endswith("ee") and len(word) == 3:  # "seed" is not a form of "see".
        return [*forms, participle]
    if word.endswith("oe"):  # Accepting `participle` here would change stored scores.
        return [*forms, past, word[:-1] + "ing"]
    if word.endswith("e"):
        return [*forms, past, participle] if re.search("[aeiouy]", word[:-1]) else forms
    if word.endswith("o"):
        forms.append(word + "es")
    # Whether a longer word doubles its last letter depends on stress, so both spellings match.
    return list(dict.fromkeys([*forms, past, participle, word + word[-1] + "ed", word + word[-1] + "ing"]))
