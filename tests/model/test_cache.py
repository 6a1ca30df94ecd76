import torch
from hypothesis import given
from hypothesis import strategies as st

from mirgemm.model.cache import Layout, PageGroup, Pages, Shared, State, group_layers

kinds = st.builds(Pages, st.integers(1, 3), st.sampled_from([2, 4])) | st.just(State(1040))


@given(st.lists(st.builds(PageGroup, kinds, st.integers(1, 6)), min_size=1, max_size=3), st.data())
def test_no_two_pages_overlap_whichever_group_has_each_slab(groups, data):
    layout = Layout(groups)
    owners = data.draw(st.lists(st.integers(0, len(groups) - 1), min_size=1, max_size=3))
    memory = layout.allocate(len(owners), "cpu").zero_()
    cache, written = layout.views(memory), 0
    for slab, group in enumerate(owners):
        first, count = slab * layout.strides[group], layout.per_slab[group]
        for layer in cache[group]:
            layer[first : first + count].view(torch.uint8).add_(1)
        page_bytes = groups[group].layers * groups[group].kind.nbytes
        assert layout.page(memory, group, first + count - 1).view(torch.uint8).sum() == page_bytes
        written += count * page_bytes
    assert memory.max() == 1 and memory.sum() == written


def test_a_layer_that_shares_takes_no_memory():
    full, windowed = Pages(2, 64), Pages(2, 64, 100)
    groups, places = group_layers([windowed, State(64), windowed, full, Shared(2), Shared(3)])
    assert groups == (PageGroup(windowed, 2), PageGroup(State(64), 1), PageGroup(full, 1))
    assert places == [(0, 0), (1, 0), (0, 1), (2, 0), (0, 1), (2, 0)]
