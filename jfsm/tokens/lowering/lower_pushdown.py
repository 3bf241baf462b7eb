"""Turns a `Pushdown` into a table over tokens, on the host.

`ByteMachine` expands it to bytes. `parts_of` finds the tokens' moves, and `Outcomes` adds a state for each
thing that a token can do to the stack. `DistanceSolver` measures the distances, and `_Table` drops the dead
states and gathers the arrays that `HostFrames` describes.
"""

import bisect
import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Int

from jfsm import _limits
from jfsm.automata import DEAD, ENDED, START, from_dfa, to_byte_dfa
from jfsm.grammars import Pushdown
from jfsm.grammars.machine.pushdown import Push
from jfsm.tokens.host_frames import FAR, HEAD, NO_EXIT, HostFrames, HostItems, HostRegisters
from jfsm.tokens.host_table import UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.distances import Distances, DistanceSolver, bits_of, key_words
from jfsm.tokens.lowering.items import check_spellable, node_hashes
from jfsm.tokens.lowering.lower import flat_table, joined_moves, lower, unspellable
from jfsm.tokens.lowering.outcomes import Outcomes
from jfsm.tokens.lowering.parts import parts_of
from jfsm.tokens.vocabulary import Vocabulary


def lower_pushdown(pushdown: Pushdown, vocabulary: Vocabulary) -> HostTable:
    if not pushdown.actions:
        return lower(to_byte_dfa(from_dfa(pushdown.dfa)), vocabulary)
    machine = ByteMachine(pushdown)
    calls = {state: action for state, action in machine.actions.items() if isinstance(action, Push)}
    exits = max([1, *(len(call.returns) for call in calls.values())])
    returned = {
        state: [*map(machine.state_of, call.returns), *[DEAD] * (exits - len(call.returns))]
        for state, call in calls.items()
    }
    places = np.array(sorted({DEAD}.union(*returned.values())))
    outcomes = Outcomes(machine)
    part, moves, walked = parts_of(machine, outcomes, places[1:], vocabulary)
    if not calls:
        return flat_table(machine.dfa, part, moves, vocabulary)

    resumes = np.zeros((len(places), walked.remainders), np.intp)
    resumes[:, 0] = places
    resumes[places.searchsorted(walked.resumes[0]), walked.resumes[1]] = walked.resumes[2]
    returns = np.array([returned[frame.call] if frame else [DEAD] * exits for frame in outcomes.frames.key])
    words = -(-max(1, *((call.keys | call.required).bit_length() for call in calls.values())) // 32)
    solver = DistanceSolver(machine, outcomes, returns, words)
    source, move_class, target = joined_moves(moves)
    distances = solver.measure(source, target)
    if distances.tokens[START, 0] == FAR:
        raise unspellable(machine.dfa, vocabulary)

    table = _Table(machine, outcomes, solver, distances, [target, resumes])
    frames = table.frames(places.searchsorted(returns), resumes, walked.most_pops)
    if pushdown.copies or machine.candidates or machine.has_counters or outcomes.updates:
        frames = dataclasses.replace(frames, registers=table.registers(words))
    if machine.has_items:
        capacity = max(piece.capacity for piece, _ in pushdown.copies)
        frames = dataclasses.replace(frames, items=table.items(capacity, walked.has_whole_tokens, vocabulary))
    # A row that can only pop in the middle of a token is dead, though it has moves.
    source, target = table.new.take(source), table.new.take(target)
    lives = (source != DEAD) & (target != DEAD)
    return HostTable(
        token_class=np.array([each.token_class for each in moves], move_class.dtype),
        part=part.take(table.kept, mode="clip"),
        distance=table.distance,
        source=source.compress(lives),
        move_class=move_class.compress(lives),
        target=target.compress(lives),
        frames=frames,
    )


class _Table:
    """Keeps only the states that are in use and can reach an exit, and gathers the arrays for those."""

    def __init__(
        self,
        machine: ByteMachine,
        outcomes: Outcomes,
        solver: DistanceSolver,
        distances: Distances,
        targets: list[Int[np.ndarray, "..."]],
    ) -> None:
        self._machine, self._outcomes, self._solver, self._distances = (
            machine,
            outcomes,
            solver,
            distances,
        )
        plans, then, tokens = solver.plans, solver.then, distances.tokens
        self._frame, self._inner, self._exit, self._remainder = np.zeros((4, solver.states), np.int32)
        self._frame[solver.push], self._inner[solver.push] = solver.frame, solver.inner
        self._exit[:], pops = NO_EXIT, list(outcomes.pops.values())
        self._exit[pops], self._remainder[pops] = np.array(list(outcomes.pops)).T
        tokens[pops], tokens[ENDED, 0] = FAR, 0
        is_live = (tokens.min(axis=1) < FAR) | (self._exit != NO_EXIT)
        is_live[plans.state.compress(is_live[plans.first :])] = True
        is_used, self._most_pushes = self._used(targets)
        is_used[plans.first :] = is_used.take(plans.state)
        is_kept = is_used & is_live.take(then)
        is_kept[: START + 1] = True
        self.kept = is_kept.nonzero()[0]
        # A state with an effect takes its other values from the state that follows it.
        self._then = then.take(self.kept)
        self.new = np.zeros(solver.states, index_dtype(len(self.kept)))
        self.new[self.kept] = np.arange(len(self.kept))
        self._tokens, self._levels = (
            tokens.take(self._then, axis=0),
            distances.levels.take(self._then, axis=0),
        )
        nearest = self._tokens[:, :-1].min(axis=1)
        self.distance = np.where(nearest < FAR, nearest, 1).astype(np.int32)
        self.distance[DEAD] = UNREACHABLE

    def frames(
        self,
        returns: Int[np.ndarray, "frames exits"],
        resumes: Int[np.ndarray, "returns remainders"],
        most_pops: int,
    ) -> HostFrames:
        # A string with a length bound takes a frame too, which does not count as a level of nesting.
        height = (
            _limits.current().stack_depth
            + self._distances.levels[: self._machine.states].max()
            + self._machine.has_counters
        )
        return HostFrames(
            frame=self._frame.take(self.kept),
            inner=self.new.take(self._inner.take(self.kept)),
            exit=self._exit.take(self._then),
            rest=self._remainder.take(self._then),
            returns=returns,
            resumes=self.new.take(resumes),
            exit_tokens=self._tokens[:, :-1],
            exit_levels=self._levels[:, :-1],
            bounds=np.array([height, most_pops, self._most_pushes]),
        )

    def registers(self, words: int) -> HostRegisters:
        machine, solver, plans, weight = (
            self._machine,
            self._solver,
            self._solver.plans,
            self._distances.weight,
        )
        effects, frames = [effect for effect, _ in self._outcomes.updates], self._outcomes.frames.key
        spend, credit, need, flip, candidates, plan = np.zeros((6, solver.states), np.int32)
        sets = {0: 0}
        rows = [
            (
                each.spends,
                sets.setdefault(each.needs, len(sets)),
                sets.setdefault(each.takes ^ each.opens, len(sets)),
            )
            for each in effects
        ]
        spend[solver.update], need[solver.update], flip[solver.update] = np.array(rows, int).reshape(-1, 3).T

        calls = (
            action for action in machine.actions.values() if isinstance(action, Push) and action.required
        )
        required = {call.key_start: call.required for call in calls}
        paying = [
            (state, machine.state_of(effect.key_start), key)
            for state, effect in zip(solver.update.tolist(), effects, strict=True)
            if effect.key_start in required
            for key in bits_of(effect.takes & required[effect.key_start])
        ]
        state, key_start, key = np.array(paying, np.intp).reshape(-1, 3).T
        np.add.at(credit, state, weight.take(plans.of(key_start, key)))
        credit[plans.first :] = weight.take(plans.weighed_by) * (plans.weighed_by != DEAD)

        live = self.new[plans.first :].nonzero()[0]
        guarded, first, row = np.unique(plans.state.take(live), return_index=True, return_inverse=True)
        bits = np.zeros((len(guarded), 32 * words), bool)
        bits[row, plans.key.take(live)] = True
        candidates[guarded], plan[guarded] = (
            len(sets) + np.arange(len(guarded)),
            self.new.take(plans.first + live.take(first)),
        )
        key_sets = np.vstack([key_words(list(sets), words), np.packbits(bits, axis=1, bitorder="little")])
        return HostRegisters(
            then=self.new.take(self._then),
            spend=spend.take(self.kept),
            credit=credit.take(self.kept),
            need=need.take(self.kept),
            flip=flip.take(self.kept),
            candidates=candidates.take(self._then),
            plan=plan.take(self._then),
            key_tokens=self._tokens[:, -1],
            key_levels=self._levels[:, -1],
            key_sets=key_sets.view("<i4"),
            budget=np.array([frame.budget if frame else 0 for frame in frames]),
            owed=self._distances.owed,
            keys=key_words([frame.keys if frame else 0 for frame in frames], words).view("<i4"),
        )

    def items(self, capacity: int, has_whole_tokens: bool, vocabulary: Vocabulary) -> HostItems:
        machine, programs = self._machine, dict[tuple, int]({(): 0})
        for piece, shifts in machine.shifts.items():
            if piece.items:
                is_met = self.new.take(np.arange(piece.dfa.states) + shifts[:, None]).any(axis=0)
                check_spellable(piece.dfa, piece.items.capacity, is_met, vocabulary)
        program, tail = np.zeros((2, self._solver.states), np.int32)
        program[self._solver.update] = [
            programs.setdefault(each.steps, len(programs)) for each, _ in self._outcomes.updates
        ]
        tail[: machine.states] = np.where(machine.is_item & (machine.tail == 0), HEAD, machine.tail)
        steps = np.zeros((len(programs), max(1, *map(len, programs)), 4), np.int64)
        for row, own in zip(steps, programs, strict=True):
            row[: len(own)] = np.array(own, np.int64).reshape(-1, 4) - [1, 0, 0, 0]
        return HostItems(
            program=program.take(self.kept),
            tail=tail.take(self._then),
            detour=np.full(len(self.kept), machine.detour),
            steps=steps.reshape(len(steps), -1).astype(np.int32),
            token_hash=node_hashes(vocabulary).T[vocabulary._trie.end_node].astype(np.int32),
            item_bounds=np.array([capacity, has_whole_tokens]),
        )

    def _used(self, targets: list[Int[np.ndarray, "..."]]) -> tuple[Bool[np.ndarray, "states"], int]:
        """Marks the targets and the states that they stand for. Also returns the most pushes of one token."""
        is_used = np.zeros(self._solver.states, bool)
        for array in targets:
            is_used[array] = True
        is_used[self._solver.then.compress(is_used)] = True
        level, pushes = self._inner.compress(is_used), 0
        while len(level := level.compress(level)):
            is_used[level], level, pushes = True, self._inner.take(level), pushes + 1
        return is_used, pushes


def unsplittable(pushdown: Pushdown, vocabulary: Vocabulary) -> str:
    """Returns the grammar's characters that the vocabulary has only inside longer tokens.

    Distances assume that every pop falls at the end of a token. If there are no such characters, that
    assumption rules out no text.
    """
    characters = _only_inside_tokens(vocabulary) if pushdown.frames else []
    bounds = [each for dfa in pushdown.dfas for each in dfa.bounds] if characters else []
    return "".join(each for each in characters if any(bisect.bisect(own, ord(each)) % 2 for own in bounds))


@functools.lru_cache(maxsize=8)
def _only_inside_tokens(vocabulary: Vocabulary) -> list[str]:
    tokens = set(filter(None, vocabulary.tokens))
    lacking = {byte for byte in set(vocabulary._trie.byte[1:]) if bytes([byte]) not in tokens}
    characters = set(b"".join(sorted(tokens)).decode(errors="ignore")) if lacking else set()
    return sorted(c for c in characters if c.encode() not in tokens and not lacking.isdisjoint(c.encode()))
