"""The eviction order of the program cache."""

from jcaffe.runtime import cache


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    programs, created = cache.ProgramCache(), []
    for key in "abacab":
        assert programs.get_or_create(key, lambda key=key: created.append(key) or key) == key
    assert created == ["a", "b", "c", "b"] and list(programs) == ["a", "b"]
