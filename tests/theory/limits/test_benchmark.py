from benchmarks import limits
from benchmarks.harness import NO_PEER


def test_the_races_run_without_their_peer():
    for what, (layers, shape, ratio) in limits.RACES.items():
        x = limits.samples(2, *(min(n, 4) for n in shape[1:]))
        row = limits.race(None, what, layers, x, ratio)
        assert NO_PEER in row.measured and row.met is None
