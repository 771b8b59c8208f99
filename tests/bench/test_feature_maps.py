from bench import feature_maps


def test_the_published_forms_give_the_heads_logits(monkeypatch):
    """`rows` compares them before it times them."""
    monkeypatch.setattr(feature_maps, "SECONDS_A_VISIT", 0)
    rows = list(feature_maps.rows(features=16, queries=1, visits=1))
    assert [(row[0], row[2]) for row in rows] == [("deep-emd", "forward"), ("frn", "forward"), ("frn", "+ backward")]
    assert all(float(row[5]) > 0 for row in rows)
