"""Works out what a whole token does to the stack, from the actions that its bytes reach.

In JSON, for example, the token `":[{` may end a key and then push two frames. The frames that a token pushes
are known in full on the host. The frame that it begins in is not known until the row runs. So what the token
does to that frame is recorded as an `Effect`, which the device tests and applies.

Each distinct outcome becomes an extra state of the table, numbered after the automaton's own.
"""

from typing import NamedTuple

from jfsm.automata import DEAD, ENDED
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars import NO_STATE
from jfsm.grammars.machine.pushdown import EndItem, Exit, Push, Update
from jfsm.tokens.host_frames import ENDS_ARRAY, ENDS_ITEM, HEAD
from jfsm.tokens.lowering.byte_machine import ByteMachine

POPPED = ENDED  # in place of a state, once a token has left the frame that it began in

# A step on an item's number: a factor, a term, how many numbers from the result on must not all belong to
# earlier items, and 0, `ENDS_ITEM` or `ENDS_ARRAY`.
ItemStep = tuple[int, int, int, int]


class Effect(NamedTuple):
    """What a token does to the registers of the frame that it begins in. Sets of keys are bit masks."""

    spends: int = 0
    needs: int = 0  # the keys that must be in the set
    takes: int = 0
    opens: int = 0
    unsure: int = 0  # the keys that it takes which may no longer be in the set
    key_start: int = NO_STATE  # of the frame, if it takes a required key
    steps: tuple[ItemStep, ...] = ()


class Pushed(NamedTuple):
    """A frame that the current token has pushed, with its registers as they now stand."""

    call: int  # the state whose action pushed it
    budget: int
    keys: int
    missing: int  # the required keys that have not come yet
    items: tuple[int, ...] = ()  # the numbers of its items so far


class StackChange(NamedTuple):
    """What a token's bytes so far have done to the stack."""

    effect: Effect = Effect()
    frames: tuple[Pushed, ...] = ()
    exit: int | None = None  # set once the token has popped the frame that it began in


_NO_EFFECT = Effect()


class Outcomes:
    def __init__(self, machine: ByteMachine) -> None:
        self._machine, self.states = machine, machine.states
        self._need: list[int] | None = machine.need.tolist() if machine.has_counters else None
        self.change = Numbering(StackChange())
        self.frames = Numbering[Pushed | None](None)  # Frame 0 is the bottom of every stack.
        self.pushes: dict[tuple[int, int], int] = {}  # by frame and inner state
        self.pops: dict[tuple[int, int], int] = {}  # by exit and remainder
        self.updates: dict[tuple[Effect, int], int] = {}  # by effect and the state that it goes on to
        self._after_actions: dict[tuple[int, ...], tuple[int, ...]] = {}

    def take_actions(self, *place: int) -> tuple[int, ...]:
        """Takes actions until a plain state is reached. `place` and the result are arguments of `outcome`."""
        if place not in self._after_actions:
            self._after_actions[place] = self._act(*place)[: len(place)]
        return self._after_actions[place]

    def outcome(self, state: int, change: int, spent: int, factor: int = 1, term: int = 0) -> int:
        """Returns the table's state for a token that ends here.

        Args:
            state: A plain state of the machine, which means one without an action.
            change: The number of the token's `StackChange`.
            spent: What the token has taken from the top frame's counter beyond that change.
            factor: With `term`, what the bytes since the last `EndItem` do to an item's number. If it is
                negative, the device first hashes the whole token.
            term: See `factor`.
        """
        effect, frames, _ = self.change.key[change]
        if self._need:
            effect, frames = _paid(effect, frames, spent + self._need[state])
            if frames and frames[-1].budget < 0:
                return DEAD
        if self._machine.has_items and self._machine.is_item[state]:
            step = abs(factor), term, HEAD if factor < 0 else int(self._machine.tail[state]), 0
            effect = effect._replace(steps=(*effect.steps, step))
        for frame in reversed(frames):
            state = self._state(self.pushes, (self.frames[frame._replace(items=())], state))
        return self.after(effect, state)

    def popped(self, change: int, remainder: int) -> int:
        effect, _, exit_ = self.change.key[change]
        assert exit_ is not None
        return self.after(effect, self.pop(exit_, remainder))

    def pop(self, exit_: int, remainder: int) -> int:
        return self._state(self.pops, (exit_, remainder))

    def after(self, effect: Effect, state: int) -> int:
        return state if effect == _NO_EFFECT else self._state(self.updates, (effect, state))

    def _state(self, states: dict, key: tuple) -> int:
        if (state := states.setdefault(key, self.states)) == self.states:
            self.states += 1
        return state

    def _act(self, state: int, change: int, spent: int, factor: int = 1, term: int = 0) -> tuple[int, ...]:
        (effect, frames, _), machine, need = self.change.key[change], self._machine, self._need
        while (action := machine.actions.get(state)) is not None:
            top = frames[-1] if frames else None
            if need and isinstance(action, Push | Exit):
                (effect, frames), spent = _paid(effect, frames, spent + need[state]), 0
                if frames and frames[-1].budget < 0:
                    break
            if isinstance(action, Push):
                frames = (*frames, Pushed(state, action.budget, action.keys, action.required))
            elif isinstance(action, Exit):
                if top is None:
                    return POPPED, self.change[StackChange(effect, (), action.number)], 0, 1, 0
                returns, frames = machine.actions[top.call].returns, frames[:-1]  # type: ignore[union-attr]
                state = DEAD if top.missing else machine.state_of(returns[action.number])
                spent = -need[state] if need else 0
                continue
            elif isinstance(action, EndItem):
                if top:  # The array began in this token, so its items are known.
                    if term in top.items:
                        break
                    frames = (*frames[:-1], top._replace(items=(*top.items, term)))
                step = factor, term, 1, ENDS_ARRAY if action.is_last else ENDS_ITEM
                effect, factor, term = effect._replace(steps=(*effect.steps, step)), 1, 0
            elif isinstance(action, Update):
                spent, key = spent + action.spends, action.key
                if key & (~top.keys if top else effect.takes):
                    break
                if top:
                    frames = (
                        *frames[:-1],
                        top._replace(keys=top.keys ^ key | action.opens, missing=top.missing & ~key),
                    )
                elif key:
                    effect = _with_key(effect, action)
            state = machine.state_of(action.then)  # type: ignore[union-attr]
        else:
            return state, self.change[StackChange(effect, frames)], spent, factor, term
        return DEAD, 0, 0, 1, 0


def _paid(effect: Effect, frames: tuple[Pushed, ...], cost: int) -> tuple[Effect, tuple[Pushed, ...]]:
    if cost and frames:
        return effect, (*frames[:-1], frames[-1]._replace(budget=frames[-1].budget - cost))
    return Effect(effect.spends + cost, *effect[1:]) if cost else effect, frames


def _with_key(effect: Effect, update: Update) -> Effect:
    return Effect(
        effect.spends,
        effect.needs | update.key & ~effect.opens,
        effect.takes | update.key,
        effect.opens | update.opens,
        effect.unsure | update.key * (not update.is_sure),
        max(effect.key_start, update.key_start),
        effect.steps,
    )
