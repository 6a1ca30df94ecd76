"""The scheduler against a stand-in for the GPU, which records in each slot the whole prefix that was computed there."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mirgemm.engine.pages import PagePool, most_pages, pages_for
from mirgemm.engine.scheduler import Scheduler
from mirgemm.engine.sequence import TokenSequence
from mirgemm.model.batch import PAGE_TOKENS

CONTEXT = 128


def next_token(tokens):
    return sum(tokens[-3:]) % 2


class Machine:
    """As in the engine, a step's tokens reach their sequences only after the next step has been scheduled."""

    def __init__(self, windows=(None,), pages=64, sequences=8, tokens=64, caching=True):
        self.scheduler = Scheduler([PagePool(pages, window) for window in windows], sequences, tokens, caching)
        self.memory = [{} for _ in windows]
        self.on_the_way, self.rows = {}, 0

    def add(self, prompt, new_tokens):
        self.scheduler.add(sequence := TokenSequence(prompt, new_tokens))
        return sequence

    def step(self):
        chunks = self.scheduler.schedule()
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        assert len(chunks) <= self.scheduler.max_sequences and rows <= self.scheduler.max_tokens
        self.rows += rows
        self.check_books()
        known = {
            sequence: (*sequence.tokens, *([self.on_the_way[sequence]] if sequence in self.on_the_way else []))
            for sequence, *_ in chunks
        }
        for sequence, start, end, _ in chunks:
            assert start < end <= len(known[sequence])
            for memory, table in zip(self.memory, sequence.tables, strict=True):
                for position in range(start, end):
                    assert table.pool.holders[self.slot(table, position)[0]] == 1, "a shared page is written"
                    memory[self.slot(table, position)] = known[sequence][: position + 1]
        for sequence, start, end, _ in chunks:
            for memory, table in zip(self.memory, sequence.tables, strict=True):
                for position in range(max(0, start + 1 - (table.pool.window or CONTEXT)), end):
                    assert memory[self.slot(table, position)] == known[sequence][: position + 1]
        for sequence, token in self.on_the_way.items():
            if not sequence.finished:
                sequence.tokens.append(token)
        self.on_the_way = {chunk.sequence: next_token(known[chunk.sequence]) for chunk in chunks if chunk.samples}

    def slot(self, table, position):
        assert position // PAGE_TOKENS >= table.first
        return table.pages[position // PAGE_TOKENS - table.first], position % PAGE_TOKENS

    def check_books(self):
        for group, pool in enumerate(self.scheduler.pools):
            held = [page for sequence in self.scheduler.running for page in sequence.tables[group].pages]
            assert list(pool.holders) == [held.count(page) for page in range(pool.count)]
            assert pool.free == pool.count - len(set(held))

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting or self.on_the_way):
                return self.check_books()
            self.step()
        raise AssertionError("a request never ends")


requests = st.tuples(
    st.integers(0, 2),  # which of three stems the prompt begins with, so that prefixes are shared
    st.integers(0, 70),
    st.lists(st.integers(0, 1), min_size=1, max_size=20),
    st.integers(0, 38),  # new tokens
    st.integers(0, 6),  # steps before the next arrival
    st.none() | st.integers(0, 10),  # a request that is cancelled or stops early then
)


@settings(max_examples=200)
@given(
    windows=st.lists(st.sampled_from([None, 1, 16, 17, 40]), min_size=1, max_size=2),
    pages=st.integers(pages_for(CONTEXT), 20),
    sequences=st.integers(1, 6),
    tokens=st.sampled_from([6, 13, 16, 50, 200]),
    caching=st.booleans(),
    arrivals=st.lists(requests, min_size=1, max_size=10),
)
def test_no_page_is_lost_or_shared_wrongly_and_every_request_ends(windows, pages, sequences, tokens, caching, arrivals):
    machine, added = Machine(windows, pages, sequences, tokens, caching), []
    for stem, length, rest, new_tokens, steps, cancelled in arrivals:
        added.append(machine.add([stem] * length + rest, new_tokens))
        for _ in range(steps):
            machine.step()
        if cancelled is not None and cancelled < len(added):
            added[cancelled].finished = True
    machine.finish()
    for sequence in added:
        assert sequence.finished or len(sequence.tokens) == sequence.final_length
        for position in range(sequence.prompt_length, len(sequence.tokens)):
            assert sequence.tokens[position] == next_token(sequence.tokens[:position])


def test_a_shared_prefix_is_computed_once_even_by_requests_that_arrive_together():
    machine = Machine(tokens=500)
    for last in range(4):
        machine.add([7] * 64 + [last], 1)
    machine.finish()
    assert machine.rows == 64 + 4


def test_a_window_gives_back_the_pages_that_it_has_passed():
    machine = Machine(windows=[20], tokens=16)
    sequence = machine.add([1] * 60, 60)
    while len(sequence.tokens) < 118:
        machine.step()
        assert len(sequence.tables[0].pages) <= most_pages(CONTEXT, 20, 16) == 4


def test_the_youngest_gives_way_when_pages_run_out():
    machine = Machine(pages=8)
    first, second = machine.add([1] * 20, 100), machine.add([2] * 20, 100)
    while not machine.scheduler.preemptions:
        machine.step()
    assert machine.scheduler.running == [first] and list(machine.scheduler.waiting) == [second]
    machine.finish()
    assert len(first.tokens) == len(second.tokens) == 120


def test_blank_pages_are_taken_first_and_then_the_longest_idle():
    pool = PagePool(3)
    pages = [pool.take() for _ in range(3)]
    pool.publish(pages[0], b"old")
    pool.publish(pages[1], b"new")
    pool.release(pages)
    assert [pool.take(), pool.take()] == [pages[2], pages[0]]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, pages[1])
