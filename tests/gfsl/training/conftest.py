import pytest
from gfsl.packs import device_graph


@pytest.fixture(autouse=True)
def _as_on_large_graphs(monkeypatch):
    monkeypatch.setattr("gfsl.data.graph._ROWS_PER_CHUNK", 50)
    # On graphs this small, even sparse features smooth into a half-full matrix.
    for kind in ("cpu", "cuda"):
        monkeypatch.setitem(device_graph._DENSE_ABOVE, kind, 0.65)
