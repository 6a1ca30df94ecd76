"""The scheduler against a stand-in for the GPU, which records in each slot the whole prefix that was computed there."""

from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mirgemm.engine import growth, prefixes
from mirgemm.engine.pages import Arena
from mirgemm.engine.scheduler import Scheduler
from mirgemm.engine.sequence import TokenSequence
from mirgemm.engine.tables import most_pages
from mirgemm.model.cache import PAGE_TOKENS, Layout, PageGroup, Pages, State

CONTEXT = 128
FULL, STATE = PageGroup(Pages(1, 2), 1), PageGroup(State(384), 1)  # a state is as large as three pages


def windowed(window, layers=1):
    return PageGroup(Pages(1, 2, window), layers)


def next_token(tokens, sample):
    return (sum(tokens[-3:]) + (sample >> len(tokens) % 3)) % 2


class Machine:
    """As in the engine, a step's tokens reach their sequences only after the next step has been scheduled."""

    def __init__(self, groups=(FULL,), spare=64, sequences=8, tokens=64, caching=True, context=CONTEXT, drafts=()):
        """The arena has `spare` slabs more than the longest sequence needs. `drafts` has (drafted, kept) pairs."""
        self.drafts = cycle(drafts or [(0, 0)])
        self.layout = Layout(groups)
        least = [2 if group is STATE else most_pages(context, group.kind.window, tokens) for group in groups]
        self.arena = Arena(self.layout, self.layout.slabs_for(least) + spare)
        self.scheduler = Scheduler(self.arena, sequences, tokens, caching)
        self.slabs = {}  # each one's group, and the contents of its pages
        self.on_the_way, self.unsettled, self.rows = {}, {}, 0

    def add(self, prompt, new_tokens, n=1, shared_prefix=0):
        samples = [TokenSequence(prompt, new_tokens, shared_prefix) for _ in range(n)]
        for index, sample in enumerate(samples):
            sample.index = index
        self.scheduler.add(samples)
        return samples

    def page(self, group, page):
        """Using a slab for one group wipes what another had there."""
        slab, place = divmod(page, self.layout.strides[group])
        assert slab < self.arena.slabs and place < self.layout.per_slab[group]
        if self.slabs.get(slab, [None])[0] != group:
            self.slabs[slab] = group, {}
        return self.slabs[slab][1].setdefault(place, {})

    def step(self):
        chunks = self.scheduler.schedule()
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        assert len(self.scheduler.running) <= self.scheduler.max_sequences and rows <= self.scheduler.max_tokens
        self.rows += rows
        rounds = self.draft(chunks, self.scheduler.max_tokens - rows)
        self.check_books()
        for group, source, target in self.arena.copies:
            content = dict(self.page(group, source))
            self.page(group, target).clear()
            self.page(group, target).update(content)
        self.arena.copies.clear()

        known = {each: hashes([*self.tokens_of(each), *rounds.get(each, [()])[0]]) for each, *_ in chunks}
        for check in self.write, self.read:
            for sequence, start, end, draws in chunks:
                (drafts, kept), ahead = rounds.get(sequence, ((), 0)), self.unsettled.get(sequence, ((), 0))[1]
                for table in sequence.tables:
                    more = kept if table.pool.is_state else len(drafts)
                    check(table, start + ahead, end + ahead + more, known[sequence], max(len(draws), 1))
        drawn = {}
        for sequence, _, _, draws in chunks:
            drafts, kept = rounds.get(sequence, ((), 0))
            for each in draws:
                drawn[each] = [*drafts[:kept], next_token([*self.tokens_of(sequence), *drafts[:kept]], each.index)]
        for sequence, tokens in self.on_the_way.items():
            if not sequence.finished:
                sequence.tokens.extend(tokens)
                sequence.finished = len(sequence.tokens) == sequence.final_length
        for sequence, (_, kept) in self.unsettled.items():
            self.scheduler.keep_drafts(sequence, kept)
        self.on_the_way, self.unsettled = drawn, rounds

    def tokens_of(self, sequence):
        return [*sequence.tokens, *self.on_the_way.get(sequence, ())]

    def draft(self, chunks, room):
        """For a step in which all decode: each sequence's drafts, and how many of them are right."""
        rounds = {}
        for chunk in chunks if all(chunk.end > chunk.sequence.prefill_end for chunk in chunks) else ():
            sequence, (count, kept) = chunk.sequence, next(self.drafts)
            unsettled = len(self.unsettled.get(sequence, [()])[0])
            count = max(min(count, room, self.scheduler.most_drafts(chunk) - unsettled), 0)
            count = count if count and self.scheduler.make_room_for_drafts(chunk, unsettled + count) else 0
            tokens = self.tokens_of(sequence)
            for index in range(count):
                tokens.append(next_token(tokens, sequence.index) ^ (index == kept))
            rounds[sequence], room = (tokens[len(tokens) - count :], min(kept, count)), room - count
        return rounds if any(drafts for drafts, _ in rounds.values()) else {}

    def write(self, table, start, end, prefixes, holders):
        pool = table.pool
        if pool.is_state:
            assert start == 0 or self.page(pool.group, table.pages[0])["state"] == prefixes[start - 1]
            assert pool.holders[table.pages[-1]] == holders, "a shared state is written"
            self.page(pool.group, table.pages[-1])["state"] = prefixes[end - 1]
            return
        for position in range(start, end):
            page = table.pages[position // PAGE_TOKENS - table.first]
            assert pool.holders[page] == holders, "a shared page is written"
            self.page(pool.group, page)[position % PAGE_TOKENS] = prefixes[position]

    def read(self, table, start, end, prefixes, _):
        first = max(0, start + 1 - table.pool.window) if table.pool.window else 0
        for position in () if table.pool.is_state else range(first, end):
            assert position // PAGE_TOKENS >= table.first
            page = self.page(table.pool.group, table.pages[position // PAGE_TOKENS - table.first])
            assert page[position % PAGE_TOKENS] == prefixes[position]

    def check_books(self):
        for group, pool in enumerate(self.arena.pools):
            held = [page for sequence in self.scheduler.running for page in sequence.tables[group].pages]
            assert pool.held == len(set(held)) and sum(pool.holders) == len(held)
            assert all(pool.holders[page] == held.count(page) for page in held)
            assert len(pool.tables) == len(self.scheduler.running)
        owned = [(pool.held + pool.blank + len(pool.idle)) / pool.per_slab for pool in self.arena.pools]
        assert all(slabs.is_integer() for slabs in owned) and sum(owned) <= self.arena.slabs

    def finish(self):
        """Returns the rows that it took."""
        before = self.rows
        for _ in range(9000):
            if not (self.scheduler.running or self.scheduler.waiting or self.on_the_way):
                self.check_books()
                return self.rows - before
            self.step()
        raise AssertionError("a request never ends")


def hashes(tokens):
    """One number for each prefix."""
    digest = 0
    return [digest := hash((digest, token)) for token in tokens]


requests = st.tuples(
    st.integers(0, 2),  # which of three stems the prompt begins with, so that prefixes are shared
    st.integers(0, 70),
    st.lists(st.integers(0, 1), min_size=1, max_size=20),
    st.integers(0, 38),  # new tokens
    st.sampled_from([1, 1, 2, 7]),  # samples
    st.integers(0, 6),  # steps before the next arrival
    st.none() | st.integers(0, 10),  # a request that is cancelled then
)
groups = st.sampled_from([FULL, STATE]) | st.builds(windowed, st.sampled_from([1, 16, 17, 40]), st.integers(1, 4))


@settings(max_examples=200)
@given(
    groups=st.lists(groups, min_size=1, max_size=3),
    spare=st.integers(0, 8),
    sequences=st.integers(1, 6),
    tokens=st.sampled_from([6, 13, 16, 50, 200]),
    caching=st.booleans(),
    arrivals=st.lists(requests, min_size=1, max_size=10),
    drafts=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=3),
)
def test_no_page_is_lost_or_shared_wrongly_and_every_request_ends(
    monkeypatch, groups, spare, sequences, tokens, caching, arrivals, drafts
):
    for name, value in ("_LEAST_SAVING", 16), ("_PROMPT_TAILS", (4, 30)), ("_ANSWER_INTERVAL", 16):
        monkeypatch.setattr(prefixes, name, value)
    machine, added = Machine(groups, spare, sequences, tokens, caching, drafts=drafts), []
    for stem, length, rest, new_tokens, n, steps, cancelled in arrivals:
        added.append(machine.add([stem] * length + rest, new_tokens, n))
        for _ in range(steps):
            machine.step()
        for sample in added[cancelled] if cancelled is not None and cancelled < len(added) else ():
            sample.finished = True
    machine.finish()
    for sample in (sample for samples in added for sample in samples):
        assert sample.finished or len(sample.tokens) == sample.final_length
        for position in range(sample.prompt_length, len(sample.tokens)):
            assert sample.tokens[position] == next_token(sample.tokens[:position], sample.index)


def test_a_shared_prefix_is_computed_once_even_by_requests_that_arrive_together():
    machine = Machine(tokens=500)
    for last in range(4):
        machine.add([7] * 64 + [last], 1)
    assert machine.finish() == 64 + 4


@pytest.mark.parametrize("groups", [[FULL], [FULL, windowed(20), STATE]], ids=["pages", "all kinds"])
def test_samples_share_their_prompt_with_no_prefix_cache(groups):
    machine = Machine(groups, caching=False)
    machine.add([1] * 70, 5, n=8)
    assert machine.finish() == 70 + 8 * 4


def test_a_prompt_is_counted_once_even_if_its_samples_take_turns():
    machine = Machine(sequences=2)
    machine.add([1] * 40, 2, n=5)
    machine.finish()
    assert (machine.scheduler.prompt_tokens, machine.scheduler.cached_tokens) == (40, 0)


def test_a_hybrid_resumes_a_chat_whether_or_not_its_template_keeps_the_answer():
    machine = Machine([FULL, STATE], spare=200, tokens=8192, context=9000)
    (first,) = machine.add([index % 251 for index in range(8000)], 1)
    machine.finish()
    machine.add([*first.tokens[:7995], 7, 7, 7], 1)
    assert machine.finish() < 150
    snapshots = len(machine.arena.pools[1].idle)
    (long_answer,) = machine.add([3] * 10, 600)
    machine.finish()
    assert len(machine.arena.pools[1].idle) == snapshots + 1
    machine.add([*long_answer.tokens, 7], 1)
    assert machine.finish() < 256


def test_a_hybrid_keeps_its_state_after_a_system_message_and_where_two_prompts_parted():
    machine, system = Machine([FULL, STATE], spare=200, tokens=8192, context=2000), [5] * 800
    for hinted, question, rows in (800, 1, 1800), (800, 2, 1000):
        machine.add(system + [question] * 1000, 1, shared_prefix=hinted)
        assert machine.finish() == rows
    for question in range(4):
        machine.add([6] * 800 + [question] * 1000, 1)
    assert machine.finish() == 2 * 1800 + 2 * 1000


def test_a_window_gives_back_the_pages_that_it_has_passed():
    machine = Machine([windowed(20)], tokens=16)
    (sequence,) = machine.add([1] * 60, 60)
    while len(sequence.tokens) < 118:
        machine.step()
        assert len(sequence.tables[0].pages) <= most_pages(CONTEXT, 20, 16) == 4


def test_one_long_sequence_and_many_short_ones_use_the_same_memory():
    machine = Machine([FULL, windowed(16, layers=4)], spare=0, tokens=16, context=1024)
    for _ in range(2):
        machine.add([1] * 1000, 24)
        machine.finish()
        for first in range(8):
            machine.add([first], 14)
        machine.step()
        assert len(machine.scheduler.running) == 8
        machine.finish()
    assert not machine.scheduler.preemptions


def test_the_youngest_gives_way_when_pages_run_out():
    machine = Machine(spare=0)
    (first,), (second,) = machine.add([1] * 20, 100), machine.add([2] * 20, 100)
    while not machine.scheduler.preemptions:
        machine.step()
    assert machine.scheduler.running == [first] and list(machine.scheduler.waiting) == [second]
    machine.finish()
    assert len(first.tokens) == len(second.tokens) == 120


@pytest.mark.parametrize("known", [True, False], ids=["from the request", "from earlier answers"])
def test_long_answers_wait_for_room_and_are_not_preempted(monkeypatch, known):
    monkeypatch.setattr(growth, "_LONG_ANSWER", 32)
    monkeypatch.setattr(growth, "_ANSWERS_REMEMBERED", 1)
    machine = Machine(spare=20)
    if not known:
        machine.add([9], 100)
        machine.finish()
    for first in range(8):
        (sequence,) = machine.add([first] * 20, 100)
        sequence.least_length += 100 * known
    for _ in range(20):
        machine.step()
    assert len(machine.scheduler.running) == 3  # there are 28 pages, and each ends with 8
    machine.finish()
    assert not machine.scheduler.preemptions


def test_blank_pages_are_taken_first_and_then_the_longest_idle():
    (pool,) = Arena(Layout([FULL]), 3).pools
    pages = [pool.take() for _ in range(3)]
    pool.publish(pages[0], b"old")
    pool.publish(pages[1], b"new")
    pool.release(pages)
    assert [pool.take(), pool.take()] == [pages[2], pages[0]]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, pages[1])


def test_a_page_key_stands_for_every_token_up_to_its_end():
    tokens = list(range(20 * PAGE_TOKENS))
    keys, stepwise = TokenSequence(tokens, 1).page_keys(20), TokenSequence(tokens, 1)
    assert len(set(keys)) == 20 and [stepwise.page_keys(count)[count - 1] for count in range(1, 21)] == keys
    for page in range(20):
        other = TokenSequence([token + (token == page * PAGE_TOKENS + 3) for token in tokens], 1).page_keys(20)
        assert other[:page] == keys[:page] and not set(other[page:]) & set(keys)
