import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from torch_geometric import datasets


@pytest.fixture(autouse=True)
def server_directory(tmp_path, monkeypatch):
    """Redirect every download URL to a local HTTP server, and yield the directory it serves."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/"
        for pyg_class in (datasets.Planetoid, datasets.Amazon, datasets.Coauthor):
            monkeypatch.setattr(pyg_class, "url", base_url)
        monkeypatch.setattr(datasets.CitationFull, "url", base_url + "{}.npz")
        monkeypatch.setattr(datasets.PPI, "url", base_url + "ppi.zip")
        monkeypatch.setattr("gfsl.data.readers.node_benchmarks.ARXIV_URL", base_url + "arxiv.zip")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield directory
        server.shutdown()
