from mirgemm.engine.speculation.adaptation import Acceptance, choose_counts
from mirgemm.engine.speculation.cost import Cost

DENSE = Cost(dense_bytes=5 * 10**9, expert_bytes=0, expert_share=1, products=7 * 10**9)
SPARSE = Cost(dense_bytes=2 * 10**9, expert_bytes=10**10, expert_share=1 / 8, products=3 * 10**9)


def counts(cost, chances):
    batch = len(chances)
    return choose_counts(chances, [7] * batch, 10**4, lambda drafts, _: 1.2 * cost(batch + drafts) / cost(batch))


def test_drafts_dwindle_as_the_batch_grows_or_each_row_reads_more_experts():
    alone, some, many = (max(counts(DENSE, [0.7] * batch)) for batch in (1, 32, 256))
    assert alone == 7 > some > many == 0
    assert counts(SPARSE, [0.7]) < [3] and counts(SPARSE, [0.99]) == [7]


def test_the_likeliest_drafts_get_the_room():
    assert choose_counts([0.9, 0.1, 0.9], [7, 7, 1], 5, None) == [4, 0, 1]


def test_a_drafter_that_is_always_wrong_is_tried_seldom_but_never_forgotten():
    acceptance, tries = Acceptance(), []
    for step in range(1000):
        acceptance.fade()
        if drafted := counts(DENSE, [acceptance.chance(0)])[0]:
            acceptance.record(0, drafted, 0)
            tries.append(step)
    assert len(tries) < 35 and tries[-1] > 850
