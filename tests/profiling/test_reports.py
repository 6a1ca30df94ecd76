"""Timelines, comparisons and pages, from made-up results."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mirgemm.profiling.results import CUBLAS, HUMMING, OURS, Machine, ModelRun, Product, Rate, Results, Timeline
from mirgemm.profiling.timeline import Charge, Launch, charges, repeated_block

MACHINE = Machine("a card", "2.11", "13.0", 3e12, 8e14)
MARKUP = "<script>$x_$"


def results(us=10.0, rate=100.0, name="o"):
    times = {CUBLAS: 30.0, HUMMING: 20.0} | ({OURS: us} if us else {})
    products = [Product(name, "nvfp4", tokens, 10**7, 10**8 * tokens, times) for tokens in (1, 16)]
    timeline = Timeline("decode:1x512", [Charge(name, 1, 2, 0.5), Charge("attend", 8, 4, 0)] * 3, 20, 5, 10**6)
    model = ModelRun(name, "nvfp4", [Rate("decode:1x512", rate, 600)], [timeline])
    return Results(name, MACHINE, products=products, models=[model])


@pytest.fixture
def saved(tmp_path):
    def save(results):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(results.to_json())
        return path

    return save


@given(st.lists(st.builds(Launch, st.just("k"), st.just(1), st.integers(0, 99), st.integers(0, 30)), min_size=1))
def test_overlapping_launches_are_charged_the_elapsed_time_once(launches):
    busy = {us for launch in launches for us in range(launch.start_us, launch.start_us + launch.duration_us)}
    elapsed = max(each.start_us + each.duration_us for each in launches) - min(each.start_us for each in launches)
    assert sum(charge.own_us for charge in charges(launches)) == len(busy)
    assert sum(charge.own_us + charge.gap_us for charge in charges(launches)) == elapsed


def test_the_layer_is_found_in_a_step():
    repeats, layer = repeated_block([Charge(name, 1, index, 0) for index, name in enumerate("xabacabacabacy")])
    assert repeats == 3 and [(c.name, c.own_us) for c in layer] == [("a", 5), ("b", 6), ("a", 7), ("c", 8)]


@pytest.mark.parametrize(
    "after, worse", [({"us": 10.4}, 0), ({"us": 5.0}, 0), ({"us": 10.6}, 2), ({"us": None}, 2), ({"rate": 90.0}, 1)]
)
def test_compare_fails_on_a_regression(profile, saved, after, worse):
    status, output, _ = profile("compare", saved(results()), saved(results(**after)))
    assert (status, output.count("WORSE")) == (int(worse > 0), worse)


def test_compare_refuses_what_it_cannot_compare(profile, saved):
    first = saved(results())
    other_card = replace(results(), machine=replace(MACHINE, device="another"))
    assert "different devices" in profile("compare", first, saved(other_card))[2]
    assert "no measurement in common" in profile("compare", first, saved(results(name="qkv")))[2]
    first.write_text(first.read_text().replace('"limit": 600', '"limit": "many"'))
    assert "results.models[0].rates[0].limit" in profile("compare", first, first)[2]


@pytest.mark.parametrize("left_out", [{}, {"products": []}])
def test_a_page_stands_alone_and_keeps_names_as_text(profile, saved, tmp_path, left_out):
    page, plot = tmp_path / "a.html", tmp_path / "a.svg"
    assert profile("report", saved(replace(results(name=MARKUP), **left_out)), "--html", page, "--svg", plot)[0] == 0
    html = page.read_text()
    assert "<script" not in html and "&lt;script&gt;" in html
    assert html.count("src=") == html.count('src="data:') == (1 if left_out else 3)
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
