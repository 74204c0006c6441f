import pytest

from gpuferry.core.system.waiting import PollInterval

SHORTEST_S = 0.002


class Poller:
    def __init__(self):
        self.now = 0
        self.pace = PollInterval(SHORTEST_S, lambda: self.now)

    def delays(self, seconds, news_every_s):
        delays, end, next_news = [], self.now + seconds, self.now
        while self.now < end:
            if had_news := self.now >= next_news:
                next_news += news_every_s
            delays.append(self.pace.delay_s(had_news))
            self.now += delays[-1]
        return delays


def test_looks_are_quick_after_news_and_slow_down_in_silence():
    delays = Poller().delays(60, news_every_s=1000)
    assert delays == sorted(delays)
    assert (delays[0], delays[-1]) == (SHORTEST_S, 0.2)


@pytest.mark.parametrize("news_every_s", [0.001, 0.02, 0.15, 1])
def test_steady_news_is_seen_soon_with_few_looks(news_every_s):
    delays = Poller().delays(100, news_every_s)
    assert len(delays) < 30 * 100
    assert max(delays) < 0.05


def test_looks_are_quick_again_for_someone_who_types():
    poller = Poller()
    assert poller.delays(10, news_every_s=0.01)[-1] > 10 * SHORTEST_S
    poller.pace.hurry()
    assert set(poller.delays(0.05, news_every_s=1)) == {SHORTEST_S}
