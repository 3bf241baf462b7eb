"""The macros of XGrammar's EBNF, such as `TagDispatch(("<call>", call))`."""

from collections.abc import Sequence
from typing import Any

from jfsm._errors import Error, UnsupportedError
from jfsm.automata.algorithms.algebra import ALL_TEXT
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.automata.core.specials import TokenSet
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat, Without
from jfsm.grammars.frontends.languages import runs_of
from jfsm.grammars.frontends.token_sets import TokenRules, id_members
from jfsm.grammars.rules.syntax import Symbol

MACROS = ("TagDispatch", "Token", "ExcludeToken", "Substring", "Regex", "TokenTagDispatch")


def expanded(name: str, given: list[Any], named: dict[str, Any], tokens: TokenRules, budget: Budget) -> Node:
    """An argument is a string, an integer, a boolean, a rule's symbol, or a list of arguments."""
    if name == "Regex":
        raise UnsupportedError(
            "The macro `Regex` is not supported. Write a rule, or join `jfsm.regex` by `+`."
        )
    if name == "TokenTagDispatch":
        raise UnsupportedError("The macro `TokenTagDispatch` is not supported. Write it with `ExcludeToken`.")
    if name == "TagDispatch":
        loops, excluded = named.pop("loop_after_dispatch", True), named.pop("excludes", [])
        are_pairs = all(type(each) is list and list(map(type, each)) == [str, Symbol] for each in given)
        if named or not are_pairs or type(loops) is not bool or not _all_are(str, excluded):
            raise Error(
                '`TagDispatch` takes pairs such as `("<tag>", rule)`, `loop_after_dispatch=true` or `false`, '
                'and `excludes=("text",)`.'
            )
        return _dispatch(given, excluded, loops, budget)
    if name == "Substring":
        if named or not _all_are(str, given):
            raise Error("`Substring` takes only strings.")
        return runs_of(given, budget)
    if named or not given or not _all_are(int, given):
        raise Error(f"`{name}` takes one or more token ids.")
    return tokens.symbol(TokenSet(id_members(",".join(map(str, given))), negated=name == "ExcludeToken"))


def _all_are(kind: type, values: Any) -> bool:
    return type(values) is list and all(type(each) is kind for each in values)


def _dispatch(pairs: Sequence[tuple[str, Symbol]], excluded: list[str], loops: bool, budget: Budget) -> Node:
    """Free text, in which each tag is followed by its rule."""
    tags = [tag for tag, _ in pairs]
    budget.spend(len(tags) * (len(tags) + len(excluded)))
    if "" in tags + excluded:
        raise Error("`TagDispatch` takes no empty tag, and excludes no empty text.")
    for tag in tags:
        if sum(other in tag for other in tags + excluded) > 1:
            raise UnsupportedError(
                f"A `TagDispatch` whose tag {tag!r} holds another tag or an excluded text is not supported."
            )
    ended = determinize(Concat((ALL_TEXT, Either((*tags, *excluded)), ALL_TEXT)), budget)
    free, past = (
        determinize(Without(ALL_TEXT, ended), budget),
        determinize(Concat((ended, Chars(ANY))), budget),
    )
    calls = tuple(
        Concat((determinize(Without(Concat((ALL_TEXT, tag)), past), budget), rule)) for tag, rule in pairs
    )
    return Concat((Repeat(Either(calls)), free)) if loops else Either((*calls, free))
