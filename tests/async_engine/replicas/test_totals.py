from headrace.replicas.totals import summed
from headrace.results import StageSeconds, Stats


def test_every_field_of_stats_is_summed():
    def stats(unit):
        seconds = StageSeconds(*(unit * n / 2 for n in range(1, 7)))
        return Stats(*(unit * n for n in range(1, 12)), seconds, unit * 100.0)

    total = summed([stats(1), stats(10)])

    assert (total, total.uptime_seconds) == (stats(11), 1100.0)
