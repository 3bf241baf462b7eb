"""Builds the minimal DFA of a text's substrings in linear time, from the text's suffix automaton."""

import regex

from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA, canonical_dfa

# Scripts that are written without spaces give no sign of where a word ends, so each character is one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"
# A substring may begin and end at these boundaries. Each depends only on the two characters beside it.
_WORD_EDGES = regex.compile(rf"(?V1)(?![\p{{M}}])(?:(?<![\w--[{_UNSPACED}]])|(?![\w--[{_UNSPACED}]]))")
_EDGE = ""  # an extra symbol that is inserted at each boundary

_Edges = dict[str, int]
_Row = tuple[bool, tuple[tuple[str, int], ...]]  # whether a state accepts, and each target's characters


def from_runs(text: str, by_words: bool, budget: Budget) -> DFA:
    """The DFA of the non-empty substrings of `text`.

    With `by_words`, a substring must consist of whole words, and have no white space at either end.
    """
    budget.check_states(len(text) + 1)
    words = filter(None, _WORD_EDGES.split(text)) if by_words else ()
    symbols = [_EDGE, *(symbol for word in words for symbol in (*word, _EDGE))] if by_words else list(text)
    edges, lengths, last = _suffix_automaton(symbols)
    start = edges[0][_EDGE] if by_words else 0
    # Every edge leads to a state of greater length. So in order of falling length, a state's targets have
    # already been merged when the state is.
    rows: dict[_Row, int] = {}
    merged: dict[int, int] = {}
    for state in sorted(range(len(edges)), key=lengths.__getitem__, reverse=True):
        if last[state] == _EDGE and state != start:
            continue
        own = edges[state]
        accepts = state != start and (not by_words or (_EDGE in own and not last[state].isspace()))
        by_target: dict[int, str] = {}
        for character, target in sorted((own | edges[own[_EDGE]] if _EDGE in own else own).items()):
            if character != _EDGE and not (by_words and state == start and character.isspace()):
                by_target[merged[target]] = by_target.get(merged[target], "") + character
        row = accepts, tuple((characters, target) for target, characters in by_target.items())
        merged[state] = rows.setdefault(row, len(rows))
    budget.check_states(len(rows))
    return canonical_dfa(merged[start], list(rows).__getitem__, charset.of)


def _suffix_automaton(symbols: list[str]) -> tuple[list[_Edges], list[int], list[str]]:
    """Returns each state's edges, the length of its longest substring, and its substrings' last symbol.

    A state stands for the substrings that end at the same set of positions. Its suffix link is the state of
    their longest suffix that also ends elsewhere (Blumer and others, 1985).
    """
    edges: list[_Edges] = [{}]
    lengths, links, last, whole = [0], [-1], [_EDGE], 0

    def new_state(own: _Edges, length: int, link: int, symbol: str) -> int:
        edges.append(own)
        lengths.append(length)
        links.append(link)
        last.append(symbol)
        return len(edges) - 1

    for symbol in symbols:
        suffix, whole = whole, new_state({}, lengths[whole] + 1, 0, symbol)
        while suffix >= 0 and symbol not in edges[suffix]:
            edges[suffix][symbol] = whole
            suffix = links[suffix]
        if suffix < 0:
            continue
        links[whole] = known = edges[suffix][symbol]
        # Only its shorter substrings also end here, so they move to a clone of the state.
        if lengths[known] > lengths[suffix] + 1:
            shorter = new_state(dict(edges[known]), lengths[suffix] + 1, links[known], symbol)
            links[whole] = links[known] = shorter
            while suffix >= 0 and edges[suffix].get(symbol) == known:
                edges[suffix][symbol] = shorter
                suffix = links[suffix]
    return edges, lengths, last
